"""`split`: a log cut in time into training, validation and test parts."""
