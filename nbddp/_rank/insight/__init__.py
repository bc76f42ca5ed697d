"""What a rank does only when it is asked why: for the visual debugger, `--detect-nan` and `--profile`."""
