"""Export the networks that an application calls, and run the application on them."""
