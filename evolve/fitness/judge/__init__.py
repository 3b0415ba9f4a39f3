"""The trusted side: the process that owns the reference, the right answers and the verdict.

`Evaluator.evaluate` is a candidate's path: `stages` checks it, `timing/` times it, and `confirmation` gives a
would-be elite a second trial. `inputs/` draws input values, `answers/` computes the reference's answers to
them, and `remote/` runs the candidate on them in a worker.

Where to add a check:

- Other input values: add an `InputDistribution` to a list in `inputs/catalog.py`.
- Another stage, which calls the kernel in a new way: add a block to `stages.py`.
- Something that must hold after every call: add it to `remote/verification.py`.

Then raise `RULES` in `core/records.py`, so that stored winners are judged again. State the new rule
in `mutators/prompts/parts/task.md` for the LLM, and in `docs/judge.md` for users.
"""
