"""What reading and writing a distribution file takes."""
