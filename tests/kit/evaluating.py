"""An evaluation that reads on where the last one stopped, as those of pretraining scripts do."""

from paddle_resume import Trainer

EVALUATING = {"evaluation_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 1}


class ReadsOn(Trainer):
    eval_dataloader = None

    def __init__(self, args, train_dataset, eval_dataset, **rest):
        datasets = {"train_dataset": train_dataset, "eval_dataset": eval_dataset} if args.should_load_dataset else {}
        super().__init__(args=args, **datasets, **rest)

    def evaluate(self, *args, **kwargs):
        if (batches := self.eval_dataloader) is None:
            batches = self.get_eval_dataloader()
            self.eval_dataloader = iter(batches)
        metrics = self.evaluation_loop(batches, "Evaluation", True, max_eval_iters=1).metrics
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


def losses(result):
    return [logged["eval_loss"] for _, logged in result.logs if "eval_loss" in logged]
