"""The insides of torch.distributed: its groups, its flight recorder and its log. Only ranks use them."""
