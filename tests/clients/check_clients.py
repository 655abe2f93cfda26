"""Other people's clients against `specformer serve`. `make check-clients` runs this file.

It runs in an environment of its own, and starts the server from the one that SPECFORMER names.
"""

import asyncio
import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pydantic
import pytest

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Else importing it asks the network.

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"
QUESTION = "Find the city where Ada lives. After that, get the temperature in that city."
SYSTEM = "Call one tool at a time, and wait for its result. Never guess a city or a temperature."
SETTINGS = {"temperature": 0, "max_tokens": 120}
# Over 4,000 tokens. All the loops under it share one server, so it is prefilled once.
HANDBOOK = "".join(
    f"Note {n}: shelf {n * 7 % 31} of the archive holds the letters of {1700 + n}.\n"
    for n in range(222)
)
LONG_SYSTEM = f"{HANDBOOK}\n{SYSTEM}"
PATIENCE = {"api_key": "none", "timeout": 3600, "max_retries": 0}


class Report(pydantic.BaseModel):
    city: str
    celsius: int


@contextlib.contextmanager
def serve(*flags):
    command = [os.environ["SPECFORMER"], "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = (re.match(r"Serving (\S+)/v1", line) for line in server.stderr)
            url = next(filter(None, lines))[1]
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr]).start()
            yield url
        finally:
            server.terminate()


@pytest.fixture(scope="class")
def large():
    flags = "--batch-size 1 --max-length 1024 --k 4 --head lookup"
    with serve(
        "--model", LARGE, *flags.split(), "--template-option", "enable_thinking=false"
    ) as url:
        yield f"{url}/v1"


@pytest.fixture(scope="class")
def large_by_default():
    with serve("--model", LARGE) as url:
        yield url


@pytest.fixture(scope="class")
def small():
    with serve("--model", SMALL, "--max-length", "512") as url:
        yield url


@pytest.fixture
def tools():
    """The second needs the first one's result. Afterwards, both must have been called."""
    calls = []

    def find_city(person: str) -> str:
        """Gives the city where a person lives."""
        calls.append(person)
        return "Bergen"

    def get_temperature(city: str) -> str:
        """Gives a city's temperature in Celsius."""
        calls.append(city)
        return "7" if city == "Bergen" else "Unknown city."

    yield [find_city, get_temperature]
    assert (calls[0], calls[-1]) == ("Ada", "Bergen")


class TestToolLoops:
    def test_the_official_client(self, large, tools):
        client, by_name = (
            openai.OpenAI(base_url=large, api_key="none"),
            {t.__name__: t for t in tools},
        )
        described = [
            openai.pydantic_function_tool(
                pydantic.create_model(name, **{next(iter(tool.__annotations__)): str}),
                description=tool.__doc__,
            )
            for name, tool in by_name.items()
        ]
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
        options = {"model": LARGE, "messages": messages, **SETTINGS}
        for _ in range(5):
            with client.chat.completions.stream(
                tools=described, parallel_tool_calls=False, **options
            ) as stream:
                messages.append(message := stream.get_final_completion().choices[0].message)
            if not message.tool_calls:
                break
            for call in message.tool_calls:
                result = by_name[call.function.name](**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        messages.append({"role": "user", "content": "Give the city and its temperature as JSON."})
        reply = client.chat.completions.parse(response_format=Report, **options)
        assert reply.choices[0].message.parsed == Report(city="Bergen", celsius=7)

    def test_langchain(self, large, tools):
        from langchain.agents import create_agent
        from langchain.agents.structured_output import ToolStrategy
        from langchain_openai import ChatOpenAI

        one_call = {"parallel_tool_calls": False}
        model = ChatOpenAI(
            model=LARGE, base_url=large, api_key="none", model_kwargs=one_call, **SETTINGS
        )
        agent = create_agent(
            model, tools, system_prompt=SYSTEM, response_format=ToolStrategy(Report)
        )
        result = agent.invoke({"messages": [("user", QUESTION)]}, {"recursion_limit": 10})
        assert result["structured_response"] == Report(city="Bergen", celsius=7)

    def test_pydantic_ai(self, large, tools):
        from pydantic_ai import Agent, UsageLimits
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        model = OpenAIChatModel(LARGE, provider=OpenAIProvider(base_url=large, api_key="none"))
        settings = {**SETTINGS, "parallel_tool_calls": False}
        agent = Agent(
            model, tools=tools, output_type=Report, instructions=SYSTEM, model_settings=settings
        )
        result = agent.run_sync(QUESTION, usage_limits=UsageLimits(request_limit=5))
        assert result.output == Report(city="Bergen", celsius=7)


def check_caching(turns):
    """Each is a turn's prompt tokens, and how many of them were cached."""
    print("Prompt and cached tokens:", turns)
    assert len(turns) >= 3 and turns[0][0] > 4000
    assert all(cached >= 0.9 * prompt for prompt, cached in turns[1:])


def run_agent(url, tools, instructions, streams, **settings):
    import agents
    from openai.types.responses import ResponseStreamEvent

    agents.set_tracing_disabled(True)
    event_type = pydantic.TypeAdapter(ResponseStreamEvent)
    agent = agents.Agent(
        name="Clerk",
        instructions=instructions,
        model=LARGE,
        tools=list(map(agents.function_tool, tools)),
        model_settings=agents.ModelSettings(parallel_tool_calls=False, **SETTINGS | settings),
    )

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", **PATIENCE) as client:
            provider = agents.OpenAIProvider(openai_client=client)
            options = {"max_turns": 5, "run_config": agents.RunConfig(model_provider=provider)}
            if not streams:
                return await agents.Runner.run(agent, QUESTION, **options)
            result = agents.Runner.run_streamed(agent, QUESTION, **options)
            async for event in result.stream_events():
                if event.type == "raw_response_event":
                    event_type.validate_json(event.data.to_json(), strict=True)
            return result

    result = asyncio.run(run())
    assert "7" in result.final_output
    return [response.usage for response in result.raw_responses]


class TestAgents:
    @pytest.mark.parametrize("streams", [True, False])
    def test_the_agents_sdk(self, large_by_default, tools, streams):
        usages = run_agent(
            large_by_default, tools, LONG_SYSTEM, streams, reasoning={"effort": "none"}
        )
        check_caching([(u.input_tokens, u.input_tokens_details.cached_tokens) for u in usages])

    @pytest.mark.parametrize("streams", [True, False])
    def test_anthropics_client(self, large_by_default, tools, streams):
        import anthropic

        event_type = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)
        runner = anthropic.Anthropic(
            base_url=large_by_default, **PATIENCE
        ).beta.messages.tool_runner(
            model=LARGE,
            system=LONG_SYSTEM,
            messages=[{"role": "user", "content": QUESTION}],
            tools=list(map(anthropic.beta_tool, tools)),
            tool_choice={"type": "auto", "disable_parallel_tool_use": True},
            max_tokens=SETTINGS["max_tokens"],
            max_iterations=5,
            stream=streams,
            extra_body={"temperature": 0},
        )
        turns = []
        for reply in runner:
            for event in reply if streams else ():
                if event.type.startswith(("message_", "content_")):
                    event_type.validate_json(event.to_json(warnings=False), strict=True)
            message = reply.get_final_message() if streams else reply
            anthropic.types.Message.model_validate_json(
                message.to_json(warnings=False), strict=True
            )
            cached = message.usage.cache_read_input_tokens
            turns.append((message.usage.input_tokens + cached, cached))
        assert message.stop_reason == "end_turn" and "7" in message.content[0].text
        check_caching(turns)

    def test_an_agent_that_thinks_finishes_under_a_cap(self, large_by_default, tools):
        usages = run_agent(large_by_default, tools, SYSTEM, streams=True, max_tokens=200)
        thought = [usage.output_tokens_details.reasoning_tokens for usage in usages]
        print("Tokens of thinking:", thought)
        assert thought[0] > 0


def run_tool(name, *arguments):
    offline = {**os.environ, "HF_HUB_OFFLINE": "1"}  # The server has fetched the model.
    command = [Path(sys.executable).with_name(name), *map(str, arguments)]
    subprocess.run(command, check=True, env=offline)


class TestEvaluationAndLoad:
    def test_lm_eval_gets_the_scores_of_its_own_back_end(self, small, tmp_path):
        sums = [(a, b) for a in range(2, 10) for b in range(3, 8)]
        rows = [
            {
                "q": f"Q: What is {a} plus {b}?\nA:",
                "choices": [f"It is {a + b + i - a % 4}." for i in range(4)],
                "label": a % 4,
            }
            for a, b in sums
        ]
        (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
        task = {
            "task": "sums",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(tmp_path / "sums.jsonl")}},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "q",
            "doc_to_choice": "choices",
            "doc_to_target": "label",
            "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
        }
        (tmp_path / "sums.yaml").write_text(json.dumps(task))
        back_ends = {
            "local-completions": f"model={SMALL},base_url={small}/v1/completions,max_length=512",
            "hf": f"pretrained={SMALL},dtype=float32",
        }
        results = []
        for name, settings in back_ends.items():
            flags = ["--tasks", "sums", "--include_path", tmp_path, "--device", "cpu"]
            flags += ["--batch_size", 8, "--log_samples", "--output_path", tmp_path / name]
            run_tool("lm_eval", "--model", name, "--model_args", settings, *flags)
            lines = next((tmp_path / name).rglob("samples*")).read_text().splitlines()
            results.append(list(map(json.loads, lines)))
        for ours, theirs in zip(*results, strict=True):
            assert (ours["acc"], ours["acc_norm"]) == (theirs["acc"], theirs["acc_norm"])
            for (a, is_greedy), (b, also) in zip(
                ours["filtered_resps"], theirs["filtered_resps"], strict=True
            ):
                assert float(a) == pytest.approx(float(b), abs=1e-3) and is_greedy == also

    def test_guidellm_runs_to_its_end(self, small, tmp_path):
        report = tmp_path / "report.json"
        flags = {
            "--backend": f"kind=openai_http,target={small}",
            "--profile": "kind=concurrent,streams=4",
            "--constraint": "kind=max_requests,count=12",
            "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
            "--output": f"kind=json,path={report}",
        }
        run_tool("guidellm", "run", *itertools.chain(*flags.items()))
        (benchmark,) = json.loads(report.read_text())["benchmarks"]
        assert not benchmark["requests"]["errored"]
        assert [row["output_tokens"] for row in benchmark["requests"]["successful"]] == [16] * 12

    def test_litellm_knows_an_overlong_prompt(self, small):
        import litellm

        messages = [{"role": "user", "content": "word " * 600}]
        with pytest.raises(litellm.ContextWindowExceededError):
            litellm.completion("openai/any", messages, api_base=f"{small}/v1", api_key="none")

    def test_a_thousand_requests_at_once_are_all_answered(self, small):
        client = openai.OpenAI(base_url=f"{small}/v1", api_key="none", max_retries=0, timeout=600)
        together = threading.Barrier(1000)

        def ask(number):
            together.wait()
            return client.completions.create(model=SMALL, prompt=str(number), max_tokens=2)

        with ThreadPoolExecutor(1000) as pool:
            assert all(reply.choices for reply in pool.map(ask, range(1000)))
