"""Images: from a message's parts to tiles, and from tiles to the features that the decoder takes."""
