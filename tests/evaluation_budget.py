"""Shortens the training inside a generator's evaluation, for tests that do not measure it."""


def reduce_evaluation_work(monkeypatch):
    from tfsgen.evaluation.generation import context, quality

    for module in (context, quality):
        monkeypatch.setattr(module, "get_probe_steps", lambda _: 40)
    monkeypatch.setattr(context, "_CLASSIC_STRENGTHS", (0.5, 1.0))
    monkeypatch.setattr(context, "_TUNING_REPEATS", 1)
