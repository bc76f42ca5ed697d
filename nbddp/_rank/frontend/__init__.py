"""What a rank shows and asks: output, displays, progress bars, tracebacks and the debugger."""
