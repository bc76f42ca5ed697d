"""What only a rank with a GPU does: keeping finished steps through an abort, and freeing GPU memory."""
