"""What the kernel passes between a rank and the front end without reading: debugger requests, and widgets' state."""
