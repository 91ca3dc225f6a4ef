"""Switches that programs set. They have no effect: TF32 follows PyTorch's switches, and no table has a capacity."""

allow_fp16 = True
allow_tf32 = False
benchmark = False
hash_rsv_ratio = 2
