# Written by a language model for this project, before any of it was tested.
anger:
  anchors: [angry, anger, furious, fury, rage, mad, outrage, outraged, hostile, hostility,
            resentment, irritated, annoyed, wrath]
  poles: [calm, patient, patience, gentle, peaceful, friendly, forgiving, tolerant, polite,
          serene, mild]
sadness:
  anchors: [sad, sadness, sorrow, grief, mourning, tears, crying, depressed, despair, lonely,
            unhappy, miserable, melancholy]
  poles: [happy, happiness, joy, joyful, cheerful, glad, delighted, delight, smiling, laughter,
          merry]
fear:
  anchors: [afraid, fear, scared, frightened, terrified, terror, panic, anxious, dread, nervous,
            worried, fearful, frightening]
  poles: [safe, secure, confident, brave, bold, courage, courageous, relaxed, reassured, assured,
          fearless]
negative:
  anchors: [bad, awful, terrible, horrible, unpleasant, nasty, worst, painful, dreadful,
            disappointing, upset, negative]
  poles: [good, great, wonderful, pleasant, nice, excellent, lovely, best, enjoyable, pleased,
          positive]
