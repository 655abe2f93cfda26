"""Other people's clients against `specformer serve`. `make check-clients` runs this file.

It runs in an environment of its own, and starts the server from the one that SPECFORMER names.
"""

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
