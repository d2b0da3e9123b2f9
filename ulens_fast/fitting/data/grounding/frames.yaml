# The prompts in which the texts are put to a model, by readout rule.
#
#   asks        "one" question at a time, "several" at once, a "record", or a tool "call"
#   texts       the share of the shuffled texts that it takes, as from and to
#   sources     how many texts a prompt holds, in turn
#   questions   the most that it asks on each text
#   batch       how many sets of sources are asked about together
#   tokens      the longest answer
#   examples    a text, a question and an answer, which come first as turns of the chat
#
# A fit that runs out of tokens leaves out the last frames.
prompt_end:
  - asks: record
    texts: [0, 1]
    batch: 14
    tokens: 80
    system: You turn text into JSON. Write null for a field that the text does not give.
    user: "Fields: {question}\nText: {sources}"
    examples:
      - [A red kettle., "item, colour, price", '{"item": "kettle", "colour": "red", "price": null}']
  - asks: record
    texts: [0, 1]
    batch: 14
    tokens: 80
    user: "{sources}\n\nGive only a JSON object with {question}."
  - asks: call
    texts: [0, 1]
    batch: 14
    tokens: 64
    system: Reply with one tool call in JSON. Use null for an argument that you were not told.
    user: "Tool: {question}\n{sources}"
    examples:
      - - Play Blue Moon.
        - play(song, volume)
        - '{"name": "play", "arguments": {"song": "Blue Moon", "volume": null}}'
  - asks: call
    texts: [0, 1]
    batch: 14
    tokens: 64
    system: Reply with one tool call in JSON.
    user: "{sources}\n\nAvailable: {question}"
    examples:
      - - Play Blue Moon at 7.
        - play(song, volume)
        - '{"name": "play", "arguments": {"song": "Blue Moon", "volume": 7}}'
  - asks: one
    texts: [0, 0.26]
    sources: [1, 1, 3]
    tokens: 20
    system: Reply with a short phrase from the context.
    user: "Context: {sources}\nQ: {question}"
    examples:
      - [The depot was shut in May for lack of drivers., "Why did the depot close?", lack of drivers]
      - [Pia Lund painted the mural with her pupils., "Who made the mural?", Pia Lund]
      - ["Slate, quarried nearby, covers most roofs.", "What are the roofs made of?", slate]
  - asks: one
    texts: [0.26, 0.5]
    sources: [1, 4, 1, 1]
    tokens: 20
    system: You are a search assistant. Be brief.
    user: "<documents>\n{sources}\n</documents>\n{question}"
    examples:
      - [Fog delayed the launch by three days., "How long was the delay?", Three days]
      - [The cup went to Leith Rowing Club., "Who won?", Leith Rowing Club]
      - [Basil dies in frost., "can basil survive frost", "No"]
  - asks: one
    texts: [0.5, 0.72]
    sources: [1, 2, 1]
    tokens: 20
    system: Use only the sources, and as few words as you can. If they do not tell, say so.
    user: "Sources:\n{sources}\n\n{question}"
    examples:
      - [The old fort became a museum in 1961., "What is the fort now?", a museum]
      - [Owls hunt mainly by ear., "Which sense do owls rely on?", hearing]
      - [The first flight lasted 12 seconds., "How long was the first flight?", 12 seconds]
  - asks: several
    texts: [0.9, 1]
    questions: 6
    tokens: 64
    user: "{sources}\n\nAnswer each question in a sentence of its own.\n{question}"
  - asks: one
    texts: [0.72, 0.81]
    questions: 8
    tokens: 40
    system: "You work at a help desk. Keep your answers short, and take them from these notes.\n\n{sources}"
    user: "{question}"
  - asks: one
    texts: [0.81, 0.9]
    sources: [1, 2]
    questions: 8
    tokens: 40
    user: "Read this:\n{sources}\n\nAnswer in one sentence. {question}"
think_end:
  - asks: one
    texts: [0, 0.5]
    questions: 4
    batch: 8
    tokens: 768
    user: "Context: {sources}\n\n{question}\nGive just the short answer."
  - asks: one
    texts: [0.5, 1]
    questions: 4
    batch: 8
    tokens: 768
    user: "<document>\n{sources}\n</document>\n\nUsing the document, reply with a brief phrase. {question}"
