"""Writing a checkpoint out in PaddleNLP's own formats. No Paddle."""
