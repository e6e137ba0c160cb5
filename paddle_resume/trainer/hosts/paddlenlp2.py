"""PaddleNLP 2.8."""

from typing import Any

from paddle_resume.trainer.hosts.adapter import Adapter


class PaddleNLP2(Adapter):
    name = "PaddleNLP"
    package = "paddlenlp"
    tested = "2.8.1"
    tested_paddle = "2.6.2"
    extra = "paddlenlp2"

    def refused(self, trainer: Any) -> dict[str, object]:
        # Its loader reaches other ranks than the one that `relay` stands in for.
        return {"--distributed_dataloader": trainer.args.distributed_dataloader}
