"""Files to tagged arrays and back."""
