"""A whole block, with its network. Only `learning` needs torch. See docs/whole-block.md."""
