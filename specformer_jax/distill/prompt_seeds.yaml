# The grammar of self-written prompts. <name> stands for a random choice from `words`, where an
# entry is a list, or one text with | between its choices.
#
# A kind's keys:
#   weight           how often it is drawn
#   opening          the forced start of the user's turn
#   most_tokens      the range from which the cap on the model's continuation is drawn
#   least_tokens     a shorter continuation gets a `bridge`, and the model goes on
#   until            the continuation is cut before this text
#   endings          each is appended to make a prompt of its own
#   follow_up        a second user turn, for `follow_up_share` of the prompts

kinds:
  question:
    weight: 13
    opening: <question>
    most_tokens: [12, 32]
    follow_up: <chat_follow_up>
    follow_up_share: 0.12
  task:
    weight: 13
    opening: <task>
    most_tokens: [12, 36]
    follow_up: <chat_follow_up>
    follow_up_share: 0.12
  writing:
    weight: 9
    opening: <writing>
    most_tokens: [16, 40]
    follow_up: <writing_follow_up>
    follow_up_share: 0.15
  puzzle:
    weight: 4
    opening: <puzzle>
    most_tokens: [32, 56]
  short_text:
    weight: 5
    opening: "<short_text_task>\n\n<short_text>"
    most_tokens: [40, 90]
  passage_then_task:
    weight: 5
    opening: <lede>
    least_tokens: 230
    most_tokens: [260, 560]
    bridge: "\n\n<bridge>"
    endings: ["\n\n<summarise_above>", "\n\n<passage_task>"]
    follow_up: <passage_task>
    follow_up_share: 0.25
  task_then_passage:
    weight: 11
    opening: <summarise_below><lede>
    least_tokens: 230
    most_tokens: [260, 560]
    bridge: "\n\n<bridge>"
    follow_up: <passage_task>
    follow_up_share: 0.8
  function:
    weight: 21
    opening: "<complete_code><imports>def <signature>:\n    \"\"\"<docstring_start>"
    most_tokens: [48, 96]
    until: '"""'
    endings: ["\n    \"\"\"\n"]
    follow_up: <code_follow_up>
    follow_up_share: 0.06
  coding:
    weight: 6
    opening: <coding>
    most_tokens: [16, 40]
    follow_up: <code_follow_up>
    follow_up_share: 0.12
  word_problem:
    weight: 13
    opening: <word_problem>
    most_tokens: [40, 56]
    until: "?"
    endings: ["?<show_work>"]
  maths:
    weight: 3
    opening: <maths>
    most_tokens: [8, 24]

words:
  name: >-
    Aisha | Ben | Carlos | Dana | Elena | Farid | Grace | Hiro | Ivy | Jack | Kira | Liam | Maria |
    Noah | Olga | Priya | Quinn | Rosa | Sam | Tom | Uma | Victor | Wendy | Yusuf | Zoe | John |
    Sarah | Mark | Emily | James | Lucy | Peter | Anna | David | Chloe | Henry | Nina | Oscar
  surname: >-
    Adams | Baker | Chen | Diaz | Evans | Fischer | Gupta | Hughes | Ito | Jones | Khan | Lopez |
    Murphy | Novak | Okafor | Patel | Reid | Silva | Turner | Walsh | Young | Rossi | Brown | Kim
  place: >-
    London | Manchester | Glasgow | New York | Texas | California | Florida | Chicago | Ohio |
    Sydney | Toronto | Paris | Berlin | Madrid | Rome | Tokyo | Beijing | Mumbai | Cairo | Nairobi |
    Lagos | Brazil | Mexico | Peru | Norway | Greece | Turkey | Iceland | Vietnam | New Zealand |
    Washington | Liverpool | Atlanta | Moscow | Ireland | South Africa | Seoul | Boston | Wales
  day: Monday | Tuesday | Wednesday | Thursday | Friday | Saturday | Sunday
  few: 2 | 3 | 4 | 5 | 6 | 7 | 8 | 9
  several: three | four | five | ten | some | a few | 5 | 3 | seven
  number: >-
    10 | 12 | 14 | 15 | 16 | 18 | 20 | 24 | 25 | 28 | 30 | 32 | 35 | 36 | 40 | 45 | 48 | 50 | 60 |
    64 | 72 | 75 | 80 | 90 | 100 | 120 | 150 | 200 | 240 | 300 | 450 | 500
  age: 19 | 22 | 24 | 27 | 29 | 31 | 34 | 38 | 42 | 45 | 51 | 56 | 63 | 68 | 74
  job: >-
    teacher | nurse | chef | farmer | lawyer | pilot | detective | software engineer | doctor |
    journalist | historian | architect | musician | tour guide | scientist | mechanic | librarian |
    financial adviser | football coach | poet | sailor | shop owner | therapist | student | painter
  topic: <science> | <science> | <humanity> | <humanity> | <technology> | <daily>
  science: >-
    photosynthesis | black holes | evolution | vaccines | climate change | plate tectonics | DNA |
    the immune system | gravity | quantum mechanics | the water cycle | volcanoes | coral reefs |
    antibiotics | the human brain | sleep | electricity | magnetism | the solar system | entropy |
    chemical bonds | renewable energy | ocean currents | hurricanes | bird migration | bees |
    dinosaurs | nuclear power | relativity | probability | prime numbers | genetics | rainforests |
    air pollution | the periodic table | sound waves | nutrition | the Moon | cell division | whales
  humanity: >-
    the Roman Empire | the French Revolution | the Cold War | ancient Egypt | the Renaissance |
    democracy | inflation | supply and demand | free trade | taxation | Stoicism | Buddhism |
    free will | human rights | Shakespeare | jazz | Impressionism | Greek mythology | immigration |
    the Industrial Revolution | World War II | the Silk Road | copyright law | the stock market |
    public education | urban planning | journalism | film noir | globalization | the Olympics |
    the printing press | cognitive bias | elections | the United Nations | poverty | modern art |
    language learning | advertising | interest rates | the civil rights movement | ethics
  technology: >-
    machine learning | artificial intelligence | cloud computing | encryption | the internet |
    electric cars | social media | blockchain | databases | neural networks | robotics | GPS |
    cybersecurity | smartphones | virtual reality | 3D printing | open source software | drones |
    solar panels | search engines | operating systems | data privacy | video games | batteries |
    space travel | online shopping | self-driving cars | computer networks | bridges | automation
  daily: >-
    remote work | time management | healthy eating | exercise | gardening | parenting | friendship |
    public speaking | saving money | recycling | meditation | teamwork | leadership | coffee |
    baking | chess | photography | hiking | pets | customer service | volunteering | basketball |
    stress | reading | travel in <place> | fashion | home repair | cycling | marketing | music
  goal: >-
    learn to play the guitar | save for a house | prepare for a job interview | run a marathon |
    start a small business | sleep better | write a novel | plan a wedding | train a puppy |
    move to <place> | ask for a raise | cook for a large family | study for my exams | lose weight |
    make new friends | fix a leaking tap | grow vegetables | learn Spanish | pay off my debt |
    become a <job> | plan a trip to <place> | stop procrastinating | build a website | buy a car |
    apologize to a friend | organize my home | lead a new team | make pizza at home | learn to draw |
    reduce my energy bill | choose a laptop | give a presentation | help my child with homework
  character: >-
    a <job> | a retired <job> | a young <job> | a lonely robot | a dragon | two rivals | a stray cat |
    an astronaut | a lighthouse keeper | a time traveler | a pirate | a child | an old king | a ghost
  scene: >-
    the ocean | autumn | a storm | a busy market | first love | an abandoned house | the night sky |
    a train journey | winter in <place> | a forest | growing old | home | a city at dawn | courage

  question:
    - What is the difference between <science> and
    - What is the difference between <technology> and
    - What are the main <aspect> of <topic>
    - What are some <aspect> of <topic>
    - What role does <topic> play in
    - What would happen if <topic>
    - What should I know about <topic>
    - What is the best way to <goal>
    - How does <topic> affect
    - How has <topic> changed
    - How is <topic> related to
    - How can I <goal>
    - How do I <goal> without
    - Why is <topic> important for
    - Why do some people think that <topic>
    - Who were the most important people in the history of <topic>
    - Which is better for a <job>, <daily> or
    - Is it true that <topic>
    - Can you explain <topic> in terms of
    - Could you tell me about <topic> and
    - I want to <goal>, but
    - I'm a <job> and I need to <goal>. What
    - I'm trying to understand <topic>. How
    - My friend <name> wants to <goal>. What
    - I have been reading about <topic>, and I wonder why
    - Do you have any tips on how to <goal>
  aspect: >-
    benefits | risks | causes | effects | principles | challenges | examples | advantages and
    disadvantages | applications | features | criticisms | stages | ethical implications
  task:
    - Explain <topic> to
    - Explain how <topic>
    - Explain the concept of <topic> and
    - Describe the <aspect> of <topic>
    - Describe how a <job> might use <technology>
    - Discuss the <aspect> of <topic> in
    - Compare and contrast <topic> and
    - Analyze the impact of <topic> on
    - List <several> <aspect> of <topic>
    - Name <several> things that a <job>
    - Give <several> tips on how to <goal>
    - Give an example of how <topic>
    - Provide a step-by-step guide on how to <goal>
    - Create a plan to <goal>
    - Create a lesson plan about <topic> for
    - Generate a list of <several> questions about <topic>
    - Generate <several> ideas for
    - Suggest <several> ways to <goal>
    - Design an experiment about <science>
    - Develop a strategy for a <job> to
    - Identify the <aspect> of <topic>
    - Outline the history of <topic>
    - Summarize the key <aspect> of <topic>
    - Define <topic> and
    - Evaluate the claim that <topic>
    - Argue for or against <topic>
    - Recommend <several> places to visit in <place>
    - Give me a recipe for
    - Act as a <job>. Tell me
    - Pretend you are <character>. How would you
    - Imagine you are a <job> in <place>. Describe
    - You are an expert in <topic>. Please
  writing:
    - Write a short story about <character> who
    - Write a <tone> story about <character> and
    - Write a <tone> poem about <scene>
    - Write a dialogue between <character> and
    - Write a <tone> paragraph describing <scene>
    - Write an essay about <topic>, focusing on
    - Write a <tone> blog post about <topic>
    - Write a product description for a
    - Write a <tone> email to a <job> asking
    - Write a letter to <name> about
    - Write a news report about <topic> in <place>
    - Write a review of a
    - Draft a <tone> speech on <topic>
    - Draft a cover letter for a job as a <job>
    - Compose a <tone> message to my
    - Craft an opening for a novel in which <character>
    - Come up with a slogan and an advertisement for
    - Help me write a <tone> announcement about
    - Tell me a story about <character> in <place>
  tone: >-
    short | persuasive | funny | formal | friendly | vivid | brief | thoughtful | professional |
    dramatic | creative | detailed | simple
  puzzle:
    - <name> is taller than <name>, and <name> is
    - "Here is a riddle: I have"
    - "Solve this logic puzzle: there are <few> boxes, and"
    - If every <job> likes <daily>, and <name>
    - Suppose that <name>, <name> and <name> are sitting in a row.
    - "Which of these does not belong with the others, and why:"
    - "Is this argument valid? Explain your reasoning. All"
    - A <job> must choose between two options. The first
    - "True or false, and why: <topic>"
    - "Answer this multiple choice question about <topic>. Which"
  short_text_task: >-
    Extract the names, places and dates from this text. | Correct the grammar of this text. |
    Rewrite the following text in a <tone> style. | Paraphrase the following. |
    Classify the sentiment of this text as positive, negative or neutral, and explain why. |
    Return the key facts of this text in JSON format. | Suggest a title for this text. |
    Edit the following paragraph to make it more concise. | List the main points of this text. |
    Translate the following into French. | Continue the following text. |
    Turn the information below into a table. | Identify the topic of the following passage.
  short_text:
    - <lede>
    - <lede>
    - I bought this last <day> and
    - Hi <name>, I wanted to
    - The restaurant we visited in <place> was
    - <name> walked into the room and
    - Last year, the company reported revenue of $<number> million,
  chat_follow_up: >-
    Can you give me a concrete example? | Explain that more simply. | What are the drawbacks? |
    Summarize your answer in two sentences. | Tell me more about the first point. | Why is that? |
    How would this apply to a <job>? | Thanks. What should I do first? | Put that in a table. |
    What would a critic say? | How does this relate to <topic>? | Are you sure? Check it again.
  writing_follow_up: >-
    Make it shorter. | Rewrite it in a <tone> style. | Now write a different ending. | Continue. |
    Turn it into a poem. | Critique what you wrote. | Rewrite it for children. | Add more detail.

  lede:
    - <dateline>Police in <place> have arrested a <age>-year-old <job> after
    - <dateline>A <age>-year-old <job> from <place> has
    - <dateline>A court in <place> heard on <day> how <name> <surname>, <age>,
    - <dateline>At least <number> people were injured on <day> when
    - <dateline>Officials in <place> announced on <day> that
    - <dateline>The government of <place> is facing criticism over
    - <dateline>President <name> <surname> said on <day> that
    - <dateline>Scientists studying <science> have discovered
    - <dateline>A new study of <daily> has found that
    - <dateline><place> manager <name> <surname> says his team
    - <dateline><name> <surname> scored twice on <day> as
    - <dateline>Former champion <name> <surname>, <age>, has
    - <dateline>Actress <name> <surname> has revealed that
    - <dateline>The family of <name> <surname>, who
    - <dateline>A mother of <few> from <place> has told how
    - <dateline>Shares in a company known for <technology> fell on <day> after
    - <dateline>Thousands of people gathered in <place> on <day> to
    - <dateline>Residents of <place> were left without
    - <dateline>Doctors in <place> are warning that
    - <dateline>A video showing a <job> who
    - When <name> <surname> moved to <place> <few> years ago,
    - The history of <topic> began
    - <dateline>A report on <topic> published on <day>
  dateline: ["", "", "", "(CNN) -- ", "<place> (Reuters) - ", "By <name> <surname>. "]
  bridge: >-
    "We | "I | "It | According to | However, | Meanwhile, | A spokesman said | Last year, | The |
    In a statement, | <name> <surname>, a <job>, said | On <day>, | But | He added | She said
  summarise_below:
    - "Summarize: "
    - "Summarize this: "
    - "Summarize the following article:\n\n"
    - "Summarize the following news story in a few sentences.\n\n"
    - "Please write a summary of the text below.\n"
    - "Give the highlights of this article: "
    - "Read this article and tell me what it is about.\n\nArticle: "
    - "Provide a <tone> summary of this report.\n\n"
  summarise_above: >-
    Summarize the article above. | Summarize this in three sentences. | TL;DR: | Summary: |
    Write a short summary of this story. | What are the main points of this text?
  passage_task: >-
    Who is mentioned in the article, and what did they do? | List the key facts as bullet points. |
    Rewrite the article in a <tone> style. | Rewrite the first paragraph in simpler words. |
    What happened, where and when? | Write <several> questions about the text, and answer them. |
    Give a more detailed summary. | Explain this story to a child. | Retell it in your own words. |
    Which statements are quoted in the text? | Why does this matter, according to the text? |
    Write a headline and an introduction for this story. | Extract all names and numbers.

  complete_code:
    - ""
    - "Complete the following Python function.\n\n"
    - "Complete this code:\n"
    - "Implement the function below.\n\n"
    - "Write the body of this function according to its docstring.\n\n"
    - "Please finish my code.\n\n"
  imports: ["", "", "from typing import List\n\n\n", "from typing import List, Tuple\n\n", "import math\n\n"]
  docstring_start: [" Return", " Given", "Return the", "\n    Given", "\n    Write a function that", "\n    You are given", " Check if", "\n    Return"]
  signature:
    - "<list_verb>_<list_quality>_<list_noun>(<list_argument>)"
    - "<list_verb>_<list_quality>(<list_argument>, <extra_argument>)"
    - "<list_verb>_<list_quality>_<list_noun>(numbers: List[int]) -> <result_type>"
    - "<text_verb>_<text_noun>(<text_argument>)"
    - "<text_verb>_<text_noun>(text: str) -> <result_type>"
    - "<text_verb>_<text_noun>(<text_argument>, <extra_argument>)"
    - "<number_verb>_<number_noun>(<number_argument>)"
    - "<number_verb>_<number_noun>(n: int) -> <result_type>"
  list_verb: count | sum | find | remove | filter | sort | get | double | merge | group | average | has | rotate | split
  list_quality: even | odd | positive | negative | unique | duplicate | largest | smallest | adjacent | prime | missing | common | nested | sorted
  list_noun: numbers | elements | values | items | pairs | indices | scores | rows
  list_argument: "lst | arr | nums | values | items: list | xs | data: List[float] | a, b"
  extra_argument: "k | n | target | limit: int | key | size | threshold: float"
  text_verb: count | reverse | remove | find | replace | extract | capitalize | encode | split | check | sort | longest | parse | swap
  text_noun: vowels | words | letters | digits | spaces | brackets | palindromes | prefix | substring | sentences | characters | date | names | case
  text_argument: "s | text | string | sentence: str | word | words: List[str]"
  number_verb: is | next | count | sum | nth | largest | compute | to | list | get
  number_noun: prime | square | factorial | fibonacci | divisors | binary | digits | power | multiple | roman | area | median | gcd | leap_year
  number_argument: "n | x | num | a, b | n: int | x: float, y: float"
  result_type: int | bool | str | float | List[int] | List[str]
  language: Python | Python | Python | Python | JavaScript | Java | C++ | Go | Rust
  coding:
    - Write a <language> function that takes a list of
    - Write a <language> function to <text_verb> the <text_noun>
    - Write a <language> program that
    - Implement a <structure> in <language>
    - How do I use a <structure> in <language> to
    - Write a SQL query that
    - Create a <language> class for a
    - Write a simple HTML page with
    - Write a shell script that
    - Explain the time complexity of a <structure> and
  structure: stack | queue | linked list | binary search | hash table | binary tree | merge sort | heap | graph search | cache | regular expression
  code_follow_up: Add tests for it. | Explain how it works. | Make it faster. | Handle empty input too. | Write it with recursion. | Add comments.

  things: >-
    apples | books | marbles | cookies | stickers | eggs | pencils | tickets | shirts | flowers |
    cupcakes | stamps | bottles of water | oranges | toy cars | chairs | candles | cards | sandwiches
  word_problem:
    - <name> has <number> <things>. <name> has <few> times as many
    - <name> has <number> <things> and gives <few> to
    - <name> buys <few> boxes of <things> for $<number> each.
    - <name> bought <number> <things> at $<few> each and
    - <name> earns $<number> per hour and works
    - <name> saves $<number> every week.
    - <name> is <few> years older than <name>, who is
    - <name> reads <number> pages on <day> and twice as many
    - <name> runs <few> miles every day, and
    - <name> makes <number> <things> a day and sells half of
    - A store sells <things> for $<few> each. On <day>,
    - A <job> has <number> <things>. If <number>% of
    - A train travels at <number> miles per hour for <few> hours
    - A school has <few> classes with <number> students each.
    - There are <number> <things> in a box. One third of
    - It takes <name> <number> minutes to
    - A rectangular garden is <number> meters long and
    - The price of <things> went up by <number>% from $<number>.
  show_work: ["", "", "", "", " Show your work.", " Let's think step by step."]
  maths:
    - "Solve for x: <few>x + <number> ="
    - What is <number>% of
    - Find the area of a triangle with a base of <number>
    - If f(x) = <few>x^2 + <number>, find
    - What is the probability of rolling <few> dice and
    - Calculate the average of <number>, <number>,
    - Find the remainder when <number>
    - Prove that the sum of
