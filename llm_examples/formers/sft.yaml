# An ordinary job of PaddleFormers. Its paths are relative to the folder that make_inputs.py has filled.
stage: SFT
fine_tuning: full
model_name_or_path: ./ernie4_5
train_dataset_type: messages
train_dataset_path: ./sft.jsonl
train_dataset_prob: "1.0"
template: default
max_seq_len: 64
output_dir: ./out
do_train: true
seed: 23
max_steps: 8
save_steps: 4
logging_steps: 1
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
learning_rate: 1.0e-3
warmup_steps: 2
report_to: none

# Leave these two out on a GPU.
device: cpu
_attn_implementation: eager
