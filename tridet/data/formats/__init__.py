"""One reader per label format. Each turns files into `Listing`s, and leaves the checks of boxes to `records`."""
