# One node, a rank on each GPU. drafthead still shards the target or the drafter if the run would not fit otherwise.
#   accelerate launch --config_file launch/ddp.yaml -m drafthead run RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8  # --num_processes overrides it
mixed_precision: "no"  # train.precision decides
