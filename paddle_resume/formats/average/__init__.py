"""This package shows the mean of several checkpoints as one `Checkpoint`, which `formats.export` can write.

`members` finds the weights in each checkpoint, `matching` refuses different models, and `mean` does the arithmetic.
"""
