# Model-labelled by la-jax. Not checked by a person.
train: images/train
val: images/train
names:
  0: "red square"
  1: "green circle"
