"""This package writes a checkpoint of ours out: as `weights`, in the `hugging_face` layout, or as a `unified` one."""
