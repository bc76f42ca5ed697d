"""`nbddp.checkpoint`. `resumable` follows the loop, `contents` knows the objects, and `folder` the files."""
