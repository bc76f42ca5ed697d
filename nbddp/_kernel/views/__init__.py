"""What the user sees. Views read state; state knows no views."""
