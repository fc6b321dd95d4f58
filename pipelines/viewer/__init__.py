"""`splatlabel view`: a page on loopback that shows published logs, and takes corrections."""
