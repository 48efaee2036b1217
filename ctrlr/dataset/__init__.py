"""From bytes to blocks of sparse rows, and from blocks to the windows that learners take."""
