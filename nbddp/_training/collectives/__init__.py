"""`gather`, `mean`, `sync` and `first`, and the exchange of values that they are built on."""
