"""Generation's FLOPs, tokens and times, against torch's FLOP counter and a clock that the model advances."""

import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from mfu_monitor import Monitor
from tests.support.helpers import Rows, ids, tiny_net

PEAKS = {"peak_tflops": 1, "mamf_tflops": 1, "peak_gb_per_s": 1}
VOCAB, WIDTH, INNER, HEADS, ROWS, LENGTH = 64, 32, 48, 4, 3, 10
PROMPT = torch.randint(3, VOCAB, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0))
TOKENS = "perf/step_generated_tokens"


def language_model(kind=hf.LlamaConfig, attention="eager", experts="eager", **settings):
    sizes = {"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 1}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS}
    config = kind(**sizes | heads | settings, pad_token_id=0, eos_token_id=None)
    return hf.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, experts_implementation=experts
    ).eval()


def generate(model, tokens=6, prompt=PROMPT, **options):
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, **options)


def greedy(scores):
    return scores.argmax(-1, keepdim=True)


def in_numpy(scores):
    return torch.from_numpy(scores.numpy().argmax(-1))[:, None]


def decode(model, tokens=6, prompt=PROMPT, *, choose=greedy, cached=True, around_pass=None, context=100):
    ids, cache = prompt, hf.DynamicCache() if cached else None
    with nullcontext() if around_pass else torch.no_grad():
        for _ in range(tokens):
            with (around_pass or nullcontext)():
                scores = model(ids, past_key_values=cache, use_cache=cached).logits[:, -1]
            ids = choose(scores) if cached else torch.cat([ids, choose(scores)], 1)[:, -context:]
    return ids


@torch.no_grad()
def decode_choosing_first(model, tokens=6):
    """Its last pass is in vain."""
    cache = hf.DynamicCache()
    scores = model(PROMPT, past_key_values=cache).logits[:, -1]
    for _ in range(tokens):
        scores = model(greedy(scores), past_key_values=cache).logits[:, -1]


def train(model):
    model(PROMPT, labels=PROMPT).loss.backward()


def counted(*runs):
    torch.manual_seed(1)
    with FlopCounterMode(display=False) as counter:
        for run in runs:
            run()
    return counter.get_total_flops()


def monitor_of(model, **options):
    rows = []
    return Monitor(model, log=lambda row, _: rows.append(row), **PEAKS, **options), rows


def steps(model, *runs, count=3, batch=PROMPT, **options):
    """The first is watched, and later ones only heard."""
    monitor, rows = monitor_of(model, **options)
    with monitor:
        for _ in range(count):
            torch.manual_seed(1)
            with monitor.step(batch, accumulating=False):
                for run in runs:
                    run()
    assert len(rows) == count and monitor.summary().warnings == ()
    return rows


def values(rows, key):
    return [row.get(key) for row in rows]


def check(model, tokens, *runs, tolerance=1e-9):
    flops, rows = counted(*runs), steps(model, *runs)
    assert values(rows, "perf/step_flops") == pytest.approx([flops] * 3, rel=tolerance)
    assert values(rows, TOKENS) == [tokens] * 3
    return rows


@pytest.fixture
def model():
    return language_model()


@pytest.fixture
def timed(model, clock):
    """A pass takes a second for each position."""
    model.model.register_forward_hook(lambda _, __, out: clock.advance(out.last_hidden_state.shape[1]))
    return model


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"tokens": 1}, 3),
        ({"tokens": 20}, 60),
        ({"do_sample": True, "top_p": 0.9, "num_return_sequences": 2}, 36),
        ({"num_beams": 2}, 18),
        ({"cache_implementation": "static"}, 18),
        ({"use_cache": False}, 18),
        ({"prompt": PROMPT[:, :1]}, 18),
        ({"prompt": PROMPT[:1], "tokens": 20, "prompt_lookup_num_tokens": 3, "eos_token_id": VOCAB}, 20),
    ],
)
def test_generate_is_counted_exactly(model, options, tokens):
    rows = check(model, tokens, partial(generate, model, **options), partial(train, model))
    assert not any(values(rows, "perf/flops_estimated"))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_later_calls_hear_only_attention_and_count_as_a_first_call_does(attention):
    model = language_model(attention=attention)
    prompts = [torch.ones(2, length, dtype=torch.long) for length in (4, 9, 5, 12)]

    def logged(prompts):
        monitor, rows = monitor_of(model)
        with monitor:
            for prompt in prompts:
                generate(model, 8, prompt)
        moved = [row["perf/decode_gb_per_s"] * row["perf/time_per_token_s"] for row in rows]
        return [pytest.approx(each) for each in zip(values(rows, "perf/step_flops"), moved, strict=True)]

    assert [each.expected for each in logged(prompts)] == [logged([prompt])[0] for prompt in prompts]


def test_an_assistant_s_work_counts_and_its_drafts_do_not(model):
    assistant = language_model(hidden_size=16)
    check(model, 8, partial(generate, model, 8, PROMPT[:1], assistant_model=assistant), tolerance=0.01)


def test_an_encoder_and_its_decoder():
    config = hf.T5Config(vocab_size=VOCAB, d_model=16, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    model = hf.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager").eval()
    check(model, 18, partial(generate, model, min_new_tokens=6))


def test_a_table_of_positions_with_the_shape_of_the_tokens_begins_no_pass():
    config = hf.GPT2Config(
        vocab_size=VOCAB, n_positions=VOCAB, n_embd=16, n_layer=1, n_head=2, eos_token_id=None
    )
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    check(model, 60, partial(generate, model, 20))


def test_a_window_that_fills_between_the_passes_that_are_heard():
    model = language_model(hf.MistralConfig, sliding_window=12)
    check(model, 48, partial(generate, model, 16), tolerance=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"around_pass": torch.inference_mode},
        {"choose": lambda scores: torch.multinomial(scores.softmax(-1), 1)},
        {"choose": in_numpy},
        {"cached": False},
        {"cached": False, "context": 13},
        {"cached": False, "choose": in_numpy},
        {"prompt": PROMPT[:, :1]},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_hand_written_loop_is_found(model, options):
    rows = check(model, 18, partial(decode, model, **options), partial(train, model))
    training = counted(partial(train, model))
    for row in rows:
        seconds = row["perf/step_time_s"] * (1 - row["perf/generation_fraction"])
        assert row["perf/training_mfu"] * seconds * 1e12 == pytest.approx(training)


def test_a_compiled_model_in_a_loop(model):
    compiled = torch.compile(nn.Sequential(nn.Embedding(VOCAB, 8), nn.Linear(8, VOCAB)), backend="eager")

    @torch.no_grad()
    def run():
        ids = PROMPT
        for _ in range(6):
            ids = greedy(compiled(ids)[:, -1])

    rows = steps(compiled, run)
    assert values(rows, TOKENS) == [18] * 3
    assert values(rows, "perf/step_flops") == [2 * ROWS * (LENGTH + 5) * 8 * VOCAB] * 3


def test_work_after_a_last_pass_that_nothing_was_chosen_from_is_not_lost(model):
    critic = nn.Linear(WIDTH, 500)
    check(
        model,
        18,
        partial(decode_choosing_first, model),
        lambda: critic(torch.ones(99, WIDTH)).sum().backward(),
    )


def test_a_loop_whose_end_was_never_heard_says_so(model):
    monitor, rows = monitor_of(model)
    with monitor:
        decode_choosing_first(model)
        with monitor.step(PROMPT, accumulating=False):
            train(model)
    assert values(rows, "perf/flops_estimated") == [1] and values(rows, TOKENS) == [18]


def test_scoring_the_result_of_a_loop_without_a_cache_is_no_decoding(timed):
    rows = check(timed, 18, torch.no_grad()(lambda: timed(decode(timed, cached=False))))
    assert values(rows, "perf/generation_fraction") == pytest.approx([75 / (75 + 16)] * 3)


@pytest.mark.parametrize("lengths", [(8, 8, 8, 8), (5, 6, 6, 7, 9)])
def test_an_evaluation_with_argmax_is_no_generation(model, lengths):
    check(model, None, torch.no_grad()(lambda: [model(PROMPT[:, :n]).logits.argmax(-1) for n in lengths]))


@pytest.mark.parametrize("users", [PROMPT[:, :1], PROMPT[:, 0]], ids=["column", "flat"])
def test_a_recommender_s_lookups_are_no_generation(users):
    model = nn.Sequential(nn.Embedding(VOCAB, 8), nn.Linear(8, VOCAB))
    check(model, None, torch.no_grad()(lambda: [model(users.clone()).topk(3) for _ in range(8)]))


def test_an_evaluation_between_steps_is_no_work_of_theirs(model):
    monitor, rows = monitor_of(model)
    with monitor:
        for _ in range(4):
            with torch.no_grad():
                model(PROMPT).logits.argmax(-1)
            with monitor.step(PROMPT, accumulating=False):
                train(model)
    assert values(rows, "perf/step_flops") == [counted(partial(train, model))] * 4


def from_embeddings(model):
    model.generate(inputs_embeds=torch.ones(ROWS, LENGTH, WIDTH), max_new_tokens=6)


@pytest.mark.parametrize("run", [generate, from_embeddings, decode, partial(decode, choose=in_numpy)])
def test_the_times(timed, clock, run):
    """A slow reward function follows."""
    for row in steps(timed, partial(run, timed), partial(clock.advance, 25), partial(train, timed)):
        assert (row["perf/time_to_first_token_s"], row["perf/time_per_token_s"]) == (10, 1)
        assert row["perf/generation_fraction"] == pytest.approx(15 / 50)
        assert row["perf/generated_tokens_per_s"] == pytest.approx(18 / 15)


@pytest.mark.parametrize("run", [generate, decode])
def test_generation_before_a_step_belongs_to_it(timed, run):
    flops = counted(partial(run, timed), partial(train, timed))
    monitor, rows = monitor_of(timed)
    with monitor:
        for _ in range(3):
            run(timed)
            with monitor.step(PROMPT, accumulating=False):
                train(timed)
    assert values(rows, "perf/step_flops") == pytest.approx([flops] * 3)
    assert values(rows, "perf/generation_fraction") == [15 / 25] * 3
    assert values(rows, "perf/data_wait_fraction") == [0] * 3
    assert values(rows, "perf/step_tokens") == [ROWS * LENGTH] * 3


@pytest.mark.parametrize("run", [generate, decode])
def test_a_monitor_with_no_steps_summarises_the_generations(timed, run):
    monitor, rows = monitor_of(timed)
    with monitor:
        for _ in range(4):
            run(timed)
    summary = monitor.summary()
    assert (summary.stage, summary.time_to_first_token_s, summary.time_per_token_s) == ("inference", 10, 1)
    assert sum(values(rows, TOKENS)) == 4 * 18


def test_generation_in_a_pause_is_only_the_validation_s(timed):
    monitor, rows = monitor_of(timed)
    with monitor:
        for _ in range(3):
            with monitor.paused():
                generate(timed)
            with monitor.step(PROMPT, accumulating=False):
                train(timed)
                with monitor.paused():
                    decode(timed)
            with monitor.paused("validation"), monitor.step(PROMPT):
                generate(timed)
    assert values(rows, "perf/step_flops") == [counted(partial(train, timed))] * 3
    assert not any(values(rows, TOKENS)) and monitor.summary().validation.time_per_token_s == 1


@pytest.mark.filterwarnings("ignore:.*generation that was not seen")
def test_a_phase_has_its_time_without_pauses_and_says_that_its_flops_are_missing(timed, clock):
    monitor, rows = monitor_of(timed)
    with monitor:
        for _ in range(3):
            with monitor.step(PROMPT, accumulating=False):
                with monitor.phase("generation"):
                    clock.advance(30)
                    with monitor.paused():
                        clock.advance(100)
                train(timed)
    assert values(rows, "perf/generation_fraction") == [0.75] * 3
    assert values(rows, "perf/flops_incomplete") == [1] * 3
    assert "generation that was not seen" in monitor.summary().warnings[0]


def test_a_phase_around_all_the_steps(timed):
    monitor, rows = monitor_of(timed)
    with monitor, monitor.phase("generation"):
        for _ in range(3):
            with monitor.step(PROMPT, accumulating=False), torch.no_grad():
                timed(PROMPT)
    assert values(rows, "perf/generation_fraction") == [1] * 3


@pytest.mark.parametrize("run", [generate, decode])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_midway_leaves_later_steps_right(model, run, error):
    flops = counted(partial(run, model), partial(train, model))
    passes = []

    def fail(*_):
        passes.append(None)
        if len(passes) in (4, 8):
            raise error

    model.lm_head.register_forward_hook(fail)
    monitor, rows = monitor_of(model)
    with monitor:
        for _ in range(2):
            with pytest.raises(error), monitor.step(PROMPT):
                run(model)
        for _ in range(3):
            with monitor.step(PROMPT, accumulating=False):
                run(model)
                train(model)
    assert values(rows, "perf/step_flops") == pytest.approx([flops] * 3)


@pytest.mark.parametrize("run", [generate, decode])
def test_generation_after_listening_has_stopped(model, allocator, monkeypatch, run):
    """Only the allocator tells of the first hand-written loop."""
    monkeypatch.setattr("mfu_monitor.flops.streak._CHECK_EVERY_S", 0)
    monitor, rows = monitor_of(model)
    with monitor:
        for step in range(21):
            with monitor.step(PROMPT, accumulating=False):
                if step in (17, 19):
                    run(model)
                    allocator.bytes += 10**6
                train(model)
    assert rows[17].get(TOKENS) == 18 if run is generate else rows[17]["perf/flops_estimated"]
    assert values(rows[18:], TOKENS) == [None, 18, None]
    assert rows[19]["perf/step_flops"] == pytest.approx(counted(partial(run, model), partial(train, model)))


def test_explain_starts_and_stops_its_profiler_inside_a_loop_s_operators(model):
    monitor, rows = monitor_of(model, explain=True)
    with monitor:
        for _ in range(10):
            with monitor.step(PROMPT, accumulating=False):
                decode(model, 3)
                train(model)
    assert monitor.summary().explanation and values(rows, TOKENS) == [9] * 10


def test_a_given_count_leaves_no_tap_behind():
    model = language_model(hf.MixtralConfig)
    rows = steps(model, partial(generate, model), flops_per_batch=1e6)
    assert values(rows, TOKENS) == [18] * 3 and values(rows, "perf/step_flops") == [1e6] * 3
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::index.Tensor", "BackendSelect")


def test_the_same_tokens_are_drawn(model):
    drawn = []
    counted(lambda: drawn.append(generate(model, 20, do_sample=True)))
    steps(model, lambda: drawn.append(generate(model, 20, do_sample=True)))
    assert all(torch.equal(drawn[0], each) for each in drawn)


@pytest.mark.gpu
def test_on_a_gpu_decoding_adds_no_sync():
    model, prompt = language_model(attention="sdpa").cuda(), PROMPT.cuda()

    def syncs(run):
        """Hugging Face has some of its own."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                torch.cuda.set_sync_debug_mode("warn")
                run()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(each.message) for each in caught)

    def work():
        generate(model, 20, prompt)
        decode(model, 20, prompt)

    def step():
        with monitor.step(prompt, accumulating=False):
            work()

    syncs(work)  # which also warns once that the mode is a prototype
    own = syncs(work)
    monitor, rows = monitor_of(model)
    with monitor:
        found = [syncs(step) for _ in range(6)]
    assert own and found[3:] == [own] * 3 and values(rows, TOKENS) == [120] * 6


@pytest.mark.gpu
def test_on_a_gpu_the_counts_are_exact_and_the_peak_bandwidth_is_found():
    model = language_model().cuda()
    run = partial(generate, model, 40, PROMPT.cuda())
    check(model, 120, run)
    with Monitor(model, peak_tflops=1, mamf_tflops=1) as monitor:
        for _ in range(5):
            run()
    summary = monitor.summary()
    assert 0 < summary.mbu < 1 and 0.5 < summary.generation_fraction <= 1 and summary.time_per_token_s > 0


def test_a_loop_that_follows_a_pause_is_heard():
    model, rows = tiny_net(), Rows()
    with Monitor(model, log=rows.log_metrics, **PEAKS) as monitor:
        for _ in range(4):
            with monitor.paused("validation"):
                pass
            tokens = ids()
            with torch.no_grad():
                for _ in range(5):
                    tokens = model(tokens)[:, -1:].argmax(-1)
            with monitor.step(batch := ids(), accumulating=False):
                model(batch).sum().backward()
    assert rows.values("perf/step_generated_tokens") == [4 * 5] * 4


def test_an_evaluation_that_scores_its_rollouts_counts_each_sequence_once(model):
    @torch.no_grad()
    def evaluate():
        rollout = generate(model)
        for _ in range(2):
            model(rollout.clone())

    rows = steps(model, evaluate, batch=["text"])
    assert values(rows, "perf/step_tokens") == [len(PROMPT) * (PROMPT.shape[1] + 6)] * 3


def test_each_update_on_one_rollout_counts_its_tokens(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def ppo():
        rollout = generate(model)
        for _ in range(3):
            model(rollout, labels=rollout).loss.backward()
            optimizer.step()

    assert values(steps(model, ppo), "perf/step_tokens") == [3 * len(PROMPT) * (PROMPT.shape[1] + 6)] * 3


@pytest.mark.filterwarnings("ignore:.*generation that was not seen")
def test_an_unseen_engine_leaves_the_training_mfu_exact(model, clock):
    monitor, _ = monitor_of(model)
    with monitor:
        for _ in range(4):
            with monitor.step(PROMPT, accumulating=False):
                with monitor.phase("generation"):
                    clock.advance(3)
                train(model)
                clock.advance(1)
    lines = {line[:15].strip(): line for line in str(monitor.summary()).splitlines()}
    assert "at least" in lines["MFU"] and "at least" not in lines["training MFU"]
