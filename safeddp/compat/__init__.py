"""What differs between the supported versions of torch and Lightning."""
