name: greenroom
pull: []
