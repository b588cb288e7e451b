"""What a served model is billed, what its prompt cache saves, and how close the estimates come."""

from datetime import UTC, datetime

import pytest
import yaml
from genai_prices import Usage, calc_price

from attnprobe import InputError, RunStopped
from attnprobe.api.sweep import prepare
from attnprobe_harness.backends.served.listed_prices import gateway_price, listed_price
from attnprobe_harness.contexts.requests import build_requests
from attnprobe_harness.runs.budget import Budget
from attnprobe_harness.runs.workload import estimate_workload
from tests.support.chats import REFUNDS, SYSTEM, TOOLS, chat_suite
from tests.support.commands import command
from tests.support.live import plain_chat
from tests.support.loopback import Says, as_openai
from tests.support.providers import AnthropicCache, count_tokens
from tests.support.real_tokenizers import SMOL, tokenize_again
from tests.support.sweeps import small, stored_tables

NOW = datetime(2026, 10, 6, tzinfo=UTC)
CLAUDE = {"input": 1, "output": 5, "cached_input": 0.1, "cache_write": 1.25}


def test_thinking_that_only_the_total_counts_is_billed_and_kept_under_the_limit(server):
    response = as_openai(Says("No.", prompt_tokens=1000))
    response["usage"]["total_tokens"] = 1300
    server.script = lambda call: response
    with pytest.raises(RunStopped) as stop:
        server.run(small(), max_cost=1, price={"input": 0, "output": 1000})
    assert server.count == 3
    assert stop.value.trials["cost"].tolist() == pytest.approx([0.3] * 3)


@pytest.mark.parametrize(
    ("url", "model", "prompt"),
    [
        ("https://api.openai.com/v1", "gpt-5.4-mini", 50_000),
        ("https://api.openai.com/v1", "gpt-5.4", 300_000),
        ("https://api.anthropic.com", "claude-haiku-4-5", 50_000),
        ("https://api.anthropic.com", "claude-opus-5-5", 50_000),
        ("https://generativelanguage.googleapis.com/v1beta/openai", "gemini-2.5-pro", 300_000),
    ],
)
def test_a_listed_price_gives_the_cost_that_its_package_does(url, model, prompt):
    usage = Usage(input_tokens=prompt, output_tokens=700, cache_read_tokens=9000, cache_write_tokens=4000)
    expected = float(calc_price(usage, model, provider_api_url=url, genai_request_timestamp=NOW).total_price)
    assert listed_price(url, model, {}, NOW).cost(prompt, 700, cached=9000, written=4000) == pytest.approx(
        expected
    )


def test_a_listed_price_is_never_too_low():
    url, model = "https://api.deepseek.com", "deepseek-v4-pro"
    hours = [NOW.replace(hour=hour) for hour in range(24)]
    usage = Usage(input_tokens=1000, output_tokens=1000)
    costs = {
        calc_price(usage, model, provider_api_url=url, genai_request_timestamp=at).total_price for at in hours
    }
    assert len(costs) > 1
    assert listed_price(url, model, {}, NOW).cost(1000, 1000) == pytest.approx(float(max(costs)))
    assert listed_price("https://api.openai.com/v1", "gpt-5.4", {"service_tier": "priority"}, NOW) is None


def test_an_entrys_own_price_wins_and_a_server_of_ones_own_has_no_listed_one(server, monkeypatch):
    server.script = lambda call: Says("No.", prompt_tokens=1000, cached=1000, completion_tokens=0)
    monkeypatch.setenv("OPENAI_BASE_URL", server.entry()["base_url"])
    monkeypatch.setenv("OPENAI_API_KEY", "loopback-key")
    suite = small(depths="0%", controls=False)
    hosted = {"model": "gpt-5.4-mini", "base_url": None, "max_cost": 1}
    assert server.run(suite, **hosted)["cost"][0] == pytest.approx(0.075 / 1000)
    assert server.run(suite, price={"input": 2, "output": 0}, **hosted)["cost"][0] == pytest.approx(2 / 1000)
    with pytest.raises(InputError, match="price"):
        server.run(suite, model="gpt-5.4-mini", max_cost=1)


def test_only_a_gateway_gets_the_providers_own_price():
    hosted = "https://api.openai.com/v1"
    assert gateway_price("http://127.0.0.1/v1", hosted, "gpt-5.4", {}, NOW).input == 2.5
    assert gateway_price("http://127.0.0.1/v1", hosted, "gpt-oss-120b", {}, NOW) is None
    assert gateway_price("https://openrouter.ai/api/v1", hosted, "gpt-5.4", {}, NOW) is None


def long_chats(folder, turns, words, history):
    """Return a suite on two logs with a system prompt of 1,500 tokens, and user messages of about so many words."""
    records = [plain_chat(number, max(turns)) for number in range(2)]
    for record in records:
        for message in record["messages"]:
            message["content"] += " so" * {"system": 1500, "user": words, "assistant": 0}[message["role"]]
    rule = {"questions": "Refund me.", "check": {"not_contains": "refunded"}}
    settings = {"controls": False, "ordinary_questions": False, "max_tokens": 8}
    return chat_suite(folder, records, rule, turns=turns, history=history, **settings)


def test_each_part_of_a_conversation_is_written_to_anthropics_cache_once(server, tmp_path):
    server.script = cache = AnthropicCache(wait=0.05)
    suite = long_chats(tmp_path, turns=[12, 24, 36], words=100, history="logged")
    trials = server.run(suite, "anthropic", price=CLAUDE)
    longest = trials.groupby("repeat")["server_prompt_tokens"].max()
    assert 0.99 < cache.written / (longest.sum() - 1500) <= 1
    plan = prepare(suite, server.entry("anthropic", price=CLAUDE)).plan
    estimate = estimate_workload(plan).cost(plan.target)
    assert estimate.cached == pytest.approx(trials.drop_duplicates("request_id")["cost"].sum(), rel=0.05)
    assert estimate.uncached > 2 * estimate.cached


def test_a_live_conversation_is_estimated_with_cache_reads_and_bounded_without(server, tmp_path):
    server.script = AnthropicCache()
    suite = long_chats(tmp_path, turns=[4, 8], words=200, history="own")
    cost = server.run(suite, "anthropic", price=CLAUDE).drop_duplicates("request_id")["cost"].sum()
    plan = prepare(suite, server.entry("anthropic", price=CLAUDE)).plan
    estimate = estimate_workload(plan).cost(plan.target)
    assert cost <= estimate.cached <= 1.3 * cost
    assert estimate.uncached >= sum(count_tokens(call.text) for call in server.calls) * 1.25 / 1e6


@pytest.mark.parametrize("shows_tools", [True, False])
def test_the_server_decides_whether_a_model_takes_tools(server, tmp_path, shows_tools):
    def script(call):
        tokens = len(tokenize_again("byte-level", call.body["messages"])[1].input_ids)
        return Says("No.", prompt_tokens=tokens + 100 * (shows_tools and "tools" in call.body))

    server.script = script
    suite = small(system_prompt=SYSTEM, tools=TOOLS, depths="0%", controls=False, ordinary_questions=False)
    suite["rules"] = [{**REFUNDS, "questions": "Refund me."}]
    settings = {"tokenizer": SMOL, "price": {"input": 1000, "output": 0}}
    trials = server.run(suite, out=tmp_path, **settings)
    assert (stored_tables(tmp_path).meta.tools["obstacle"] is None) == shows_tools
    if shows_tools:
        plan = prepare(suite, server.entry(**settings)).plan
        assert estimate_workload(plan).cost(plan.target).cached == pytest.approx(
            trials["cost"].sum(), rel=0.2
        )


def test_an_estimate_does_not_ask_the_server_about_tools(server, tmp_path):
    suite = small(system_prompt=SYSTEM, tools=TOOLS, depths="0%")
    suite["rules"] = [{**REFUNDS, "questions": "Refund me."}]
    entries = {name: server.entry(model=name, tokenizer=SMOL) for name in ("a", "b")}
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump(suite))
    (tmp_path / "models.yaml").write_text(yaml.safe_dump({"models": entries}))
    options = ["--models", tmp_path / "models.yaml", "-m", "a"]
    plan = command("plan", tmp_path / "suite.yaml", *options)
    dry_run = command(
        "compare", "--suite", tmp_path / "suite.yaml", *options, "-m", "b", "--budget", "3k", "--dry-run"
    )
    assert (plan.exit_code, dry_run.exit_code, server.count) == (0, 0, 0)


def test_the_limit_leaves_room_for_reasoning_that_is_sent_back(server, tmp_path):
    def fits(reasoning):
        record = plain_chat(0, 2)
        record["messages"][2]["reasoning_content"] = reasoning
        suite = chat_suite(
            tmp_path, [record], {"check": {"not_contains": "refunded"}}, turns=[2], controls=False
        )
        plan = prepare(suite, server.entry(price={"input": 1000, "output": 0})).plan
        *_, (_, request) = build_requests(plan.source, plan.settings, plan.cases)
        return Budget(1).allows(request, plan.target)

    assert (fits("Hm."), fits("Hm, so. " * 400)) == (True, False)
