"""The host under test, which is the one that `paddle_resume.Trainer` builds on."""

from importlib import import_module

from paddle_resume import installed

PACKAGE = installed.default_host()


def module(name):
    return import_module(f"{PACKAGE}.{name}")


stock = module("trainer")
LOGGER = module("utils.log").logger.logger.name
IS_FORMERS = PACKAGE == "paddleformers"

_RENAMED = {
    "tensor_parallel_degree": "tensor_model_parallel_size",
    "pipeline_parallel_degree": "pipeline_model_parallel_size",
    "sharding_parallel_degree": "sharding_parallel_size",
}
_SWITCHES = {
    "disable_batch_p2p_comm": {"batch_p2p_comm": False},
    "disable_partial_send_recv": {"partial_send_recv": False},
    "split_param": {"split_param": True},
}


def spelled(flags):
    """PaddleNLP's flags as the host spells them, and with PaddleNLP's defaults."""
    if not IS_FORMERS:
        return flags
    spelt = {"amp_master_grad": False, "sharding": "", "split_param": False}
    spelt["stage1_reduce_avg"] = flags.get("sharding") != "stage1"  # gloo cannot average
    for name, value in flags.items():
        if name.endswith("_parallel_config"):
            for word in value.split():
                spelt |= _SWITCHES.get(word, {word.removeprefix("enable_"): True})
        else:
            spelt[_RENAMED.get(name, name)] = value
    return spelt
