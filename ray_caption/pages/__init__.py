"""What is written for people to look at: the gallery, the page of `explain`, and a search's plot."""
