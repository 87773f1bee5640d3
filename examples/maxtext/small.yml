# A short run on eight CPU devices that needs no network. `model_name` chooses the model.
base_config: base.yml
run_name: small
override_model_config: true

hardware: cpu
ici_fsdp_parallelism: 2
ici_expert_parallelism: 2
ici_tensor_parallelism: 2

skip_jax_distributed_system: true
dataset_type: synthetic
enable_checkpointing: false
enable_tensorboard: false
enable_goodput_recording: false
monitor_goodput: false
jax_cache_dir: ""
log_config: false

steps: 10
learning_rate: 3.0e-3
per_device_batch_size: 1
max_target_length: 32
dtype: float32
attention: dot_product
load_balance_loss_weight: 0.01
