"""What crosses between users and the library: checked inputs in, a status out."""
