"""Reading and writing video files. Both need the extra `video`."""
