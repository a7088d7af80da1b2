"""The commands that need no ML stack, one file each. `serve` and `bench` are in modelstage_vllm."""
