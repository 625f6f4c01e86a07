"""Taking the place of other compilers' tuners."""
