"""This package writes a checkpoint of ours out in PaddleNLP's formats: as `weights`, or as a `unified` checkpoint."""
