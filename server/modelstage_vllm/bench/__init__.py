"""`modelstage bench`, and the measuring of one stream in a child process."""
