"""PaddleNLP 3.0, whose names and habits the rest of the code takes for granted."""

from paddle_resume.trainer.hosts.adapter import Adapter


class PaddleNLP3(Adapter):
    name = "PaddleNLP"
    package = extra = "paddlenlp"
    since = 3
    tested = "3.0.0b4"
    tested_paddle = "3.3.1"
