"""Finding a data set's images, splits and classes in its folder."""
