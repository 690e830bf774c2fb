"""One reader for each kind of file that holds many images. Each gives `Contents`."""
