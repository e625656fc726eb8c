"""Taking batches through a model, for the statistics that its layers are pruned and refitted by.

Start at `stages.py`: `Calibration.stages` is the generator that `one_shot` and `prune_channels`
loop over. The other modules are its parts:

- Before the run: `batches` reads the data, `plan` finds each layer's inputs (with
  `submatrices`, `rows`, `drift` and `blocks`), and `padding` follows the tokens.
- During it: `schedule` cuts the program into segments, `collect` runs them, and `statistics` sums
  what they give.
- For the loop's body: `state` holds the weights so far, and `refit` fits one by least squares.
"""
