/* The kernel includes this, and needs nothing from it. */
