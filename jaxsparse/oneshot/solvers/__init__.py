"""The solvers, a file for each. A solver prunes one matrix, given the Gram matrix of its inputs.

To add one, copy `wanda.py`: a frozen dataclass that extends `base.MatrixSolver` and writes
`_prune`. Give it a `needs` if it wants more or less than the Gram matrix (`contract.py`). Then:

1. Export it from `oneshot/__init__.py` and `jaxsparse/__init__.py`, and pin the new API with
   `python -m tests.test_public_api`.
2. Add it to `SOLVERS` in `cli/prune_options.py`, for the command's `--solver`.
3. List it in `docs/api/one-shot.rst`, and say in `docs/one-shot.md` when to choose it.
4. Add it to `SOLVERS` in `tests/oneshot/test_solvers.py`, whose tests every solver passes, and to
   `FITTING` there if it changes the weights that it keeps.
5. Add it to `SOLVERS` in `tests/programs.py`, whose programs are compiled for accelerators.
"""
