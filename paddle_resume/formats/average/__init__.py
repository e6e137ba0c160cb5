"""This package shows the mean of several checkpoints as one `Checkpoint`, which `formats.export` can write.

`members` finds the weights in each checkpoint, and `matching` refuses different models. `mean` does the arithmetic
on what `reading` brings from the disk.
"""
