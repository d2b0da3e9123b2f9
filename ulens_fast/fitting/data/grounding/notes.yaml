# Model-written and made up, in the form of articles.yaml: help pages, lists, tables, and sources
# of which one corrects another.
- text: Unopened items can be returned within 30 days of delivery, and opened ones within 14. Refunds go back to the original card in five working days. Return postage is free for members; others pay £3.95. Earrings and gift cards cannot be returned.
  asks:
    I opened the box. How long do I have to send it back?: 14
    When will I get my money?: five | 5
    I'm not a member, what does a return cost?: 3.95
    Can I return earrings?: "no"
    Do members get free return postage?: "yes"
    How long do I have to exchange a faulty item?:
    What does membership cost?:
    How long does delivery take?:
    What address do I send returns to?:
- text: |-
    Plan | Price a month | Storage | Users
    Starter | $6 | 50 GB | 1
    Team | $18 | 500 GB | 10
    Business | $45 | 2 TB | 40
  asks:
    How much storage comes with Team?: 500
    Which plan allows 40 users?: Business
    What does the cheapest plan cost?: 6
    Which is the smallest plan for five people?: Team
    Does Starter allow three users?: "no"
    How much is the Enterprise plan?:
    What does Team cost for a year?:
    How long is the free trial?:
    Which plan includes phone support?:
- text: |-
    To reset the router:
    1. Unplug the yellow cable.
    2. Hold the recessed button for 12 seconds, until the light turns amber.
    3. Wait two minutes for the light to turn white.
    4. Sign in with the password on the base.
  asks:
    How long do I press the button?: 12
    What colour is the light when the router is ready?: white
    Where can I find the password?: base
    What do I do first?: unplug | yellow
    Should I unplug the yellow cable?: "yes"
    What does a red light mean?:
    What is the default user name?:
    How long do I hold the button to pair a device?:
    Where does the blue cable go?:
- text: |-
    [Handbook, 2021] Staff get 22 days of leave, and may work from home one day a week. Expenses are approved by the finance office.
    [Update, 2024] Leave is now 26 days. Expenses are now approved by your line manager. The rest of the handbook still applies.
  asks:
    How many days of leave do I get?: 26
    Who signs off my expenses?: manager
    How often can I work from home?: one day | once
    How much leave was there before the update?: 22
    Does the finance office still approve expenses?: "no"
    How many sick days do I get?:
    How many days of leave can I carry over?:
    Who approves overtime?:
- text: The clinic is open from 8:00 to 18:00 on weekdays and until noon on Saturdays. Blood tests are taken before 10:30, without an appointment. Dr Imani sees children on Tuesdays, and Dr Foss runs the diabetes clinic on Thursdays. Repeat prescriptions take 48 hours.
  asks:
    What time do you close on Saturday?: noon | 12
    Which doctor should my son see?: Imani
    How late can I come for a blood test?: "10:30"
    Do I need an appointment for a blood test?: "no"
    Is the clinic open on Wednesday?: "yes"
    Which day is the asthma clinic?:
    How long do blood test results take?:
    What is the clinic's phone number?:
    Who sees children on Fridays?:
- text: |-
    Train  Leaves  Arrives  Platform  To
    R12    07:15   08:40    3         Easton
    R18    09:05   10:10    1         Millbrook
    X4     11:30   12:05    6         Easton
  asks:
    Which platform is the Millbrook train on?: 1
    When does the X4 get in?: "12:05"
    Which train leaves earliest?: R12
    When is the last train to Easton?: "11:30"
    Does the R18 go to Easton?: "no"
    When does the R20 leave?:
    How much is a ticket to Millbrook?:
    Which platform is the train to Weston on?:
    When is the first train back from Easton?:
- text: The API allows 600 requests a minute for each key, and answers with status 429 beyond that. Tokens expire after one hour; refresh tokens last 30 days. Uploads are limited to 25 MB. Version 1 was retired in March, and version 2 returns dates in UTC. Webhooks are retried three times.
  asks:
    What status do I get when I am rate limited?: 429
    How long is a refresh token valid?: 30
    What's the biggest file I can send?: 25
    Can I still use version 1?: "no"
    Are failed webhooks tried again?: "yes"
    What status do I get for an expired token?:
    What is the size limit for downloads?:
    When will version 2 be retired?:
    How long is the wait between webhook retries?:
- text: |-
    Lentil soup (serves 4)
    - 250 g red lentils
    - 2 carrots
    - 1 onion
    - 1.2 litres of stock
    - 2 tsp cumin
    Fry the onion for 5 minutes, add the rest, and simmer for 25.
  asks:
    How much stock do I need?: 1.2
    How long does it simmer?: 25
    Which spice goes in?: cumin
    How many people does it feed?: 4 | four
    Is there an onion in it?: "yes"
    How much salt do I add?:
    How many potatoes do I need?:
    How long does it keep in the fridge?:
    How many calories are in a serving?:
- text: |-
    Email from Priya, Monday: The review is on Thursday at 14:00 in room 5. Tom will present the budget.
    Email from Priya, Tuesday: Change of plan, the review moves to Friday at 10:00, same room. Tom is away, so Lena will present.
  asks:
    What day is the review?: Friday
    Who is presenting the budget?: Lena
    Where is the review?: 5
    What time does it start?: 10
    Will Tom present?: "no"
    How long will the review last?:
    Where has Tom gone?:
    Who is taking the minutes?:
- text: Economy fares include one cabin bag of up to 8 kg. A checked bag of 23 kg costs €35 online or €60 at the airport. Check-in closes 45 minutes before departure. Cats and small dogs may travel in the cabin for €50. Tickets can be changed until the day before, but are not refundable.
  asks:
    How heavy can my hand luggage be?: 8
    What do I pay for a suitcase at the desk?: 60
    How much is it to bring my cat?: 50
    Can I get a refund on my ticket?: "no"
    Can I change my flight two days before?: "yes"
    What is the fee for changing a ticket?:
    How heavy can a cabin bag be in business class?:
    When does check-in open?:
    How much does it cost to bring a bicycle?:
- text: |-
    | Region | Q1 sales | Q2 sales | Manager |
    | --- | --- | --- | --- |
    | North | 410 | 385 | Okoye |
    | South | 290 | 340 | Lindgren |
    | West | 515 | 560 | Baptiste |
  asks:
    What did the South sell in Q2?: 340
    Who runs the region with the highest sales?: Baptiste
    In which region did sales fall?: North
    What were Okoye's sales in Q1?: 410
    Did sales in the West rise?: "yes"
    What did the East sell in Q1?:
    What did the North sell in Q3?:
    What was the profit in the West?:
    Who managed the South before Lindgren?:
- text: The policy covers theft and fire up to $40,000, with an excess of $250. Bicycles are covered only while locked, and up to $800. Flood damage is excluded. Claims must be made within 60 days, and a theft must be reported to the police within 24 hours.
  asks:
    How much of a claim do I pay myself?: 250
    What is the most I can get for my bike?: 800
    How soon must I tell the police?: 24
    Am I covered for floods?: "no"
    Is fire damage covered?: "yes"
    What is the limit for jewellery?:
    How much is the monthly premium?:
    How long does it take for a claim to be paid?:
    What is the excess for storm damage?:
- text: |-
    Release notes
    3.2: Adds dark mode. Fixes a crash when printing.
    3.1: Adds export to PDF. Drops support for Windows 8.
    3.0: New search. Settings move to config.toml.
  asks:
    Which version brought PDF export?: 3.1
    What bug was fixed in the latest version?: crash | printing
    Where are the settings kept?: config.toml
    Does 3.2 run on Windows 8?: "no"
    Is there a dark mode?: "yes"
    Which version added export to Word?:
    When was 3.0 released?:
    What is new in 3.3?:
    Which bug was fixed in 3.1?:
- text: |-
    Source A (press release, 2 May): The fire at the Delta warehouse injured four people and was caused by a heater.
    Source B (fire service, 9 May): Contrary to first reports, six people were injured, and the cause was faulty wiring. Forty firefighters attended.
  asks:
    How many people were hurt?: six | 6
    What started the fire?: wiring
    What was blamed at first?: heater
    How many firefighters were there?: forty | 40
    Was a heater the real cause?: "no"
    How much did the damage cost?:
    Who owns the warehouse?:
    At what time did the fire start?:
- text: "Kestrel K2 e-bike. Range: 90 km. Weight: 21 kg. Motor: 250 W, in the rear hub. The battery is removable and charges in 4.5 hours. The frame has a warranty of five years, and the battery of two. Sold in grey and green."
  asks:
    How far does it go on one charge?: 90
    How long is the battery guaranteed?: two | 2
    Where is the motor?: rear
    Can I take the battery out?: "yes"
    Does it come in red?: "no"
    What is its top speed?:
    How much does the battery weigh?:
    How many gears does it have?:
    How long is the warranty on the motor?:
- text: |-
    Ticket 8841. Customer: Ravi Menon. He was charged twice for order 5520 on 3 June. Agent Clara refunded $64 on 5 June and added a $10 voucher. He also asked about a late parcel, order 5533, which is with the courier.
  asks:
    Which order was billed twice?: 5520
    How much was paid back?: 64
    Who handled the ticket?: Clara
    When was the refund made?: 5 June | June 5
    Did the customer get a voucher?: "yes"
    When will order 5533 arrive?:
    Which courier has the parcel?:
    When does the voucher expire?:
    How much did order 5533 cost?:
- text: Take one tablet twice a day with food, for seven days. Do not take more than three in 24 hours. It is not suitable for children under 12. It may cause drowsiness, so do not drive. Store it below 25 degrees. If you miss a dose, skip it.
  asks:
    How long is the course?: seven | 7
    What is the most I can take in a day?: three | 3
    What should I do if I forget one?: skip
    Can my 8-year-old take it?: "no"
    Should I take it with a meal?: "yes"
    How many milligrams are in a tablet?:
    What is the dose in pregnancy?:
    How soon does it start to work?:
    Which other medicines should I avoid?:
- text: |-
    Bin collections
    * Monday: food waste (green bin)
    * Wednesday: paper and card (blue bin)
    * Every second Friday: general waste (black bin)
    Glass goes to the bottle bank on Mill Lane. Put bins out by 6:30.
  asks:
    Which bin does cardboard go in?: blue
    When is food waste picked up?: Monday
    Where do I take bottles?: Mill Lane | bottle bank
    Is general waste collected every week?: "no"
    Is paper collected on Wednesday?: "yes"
    Which day is garden waste collected?:
    What goes in the brown bin?:
    Where do I take batteries?:
    What does a new bin cost?:
- text: |-
    Old help page: Transfers abroad cost $15 and take four days. The daily limit is $2,000.
    Current help page: Transfers abroad cost $9 and take two days. Transfers at home are free. Cards can be frozen in the app.
  asks:
    What does it cost to send money abroad?: 9
    How long does an international transfer take?: two | 2
    Where can I freeze my card?: app
    Is there a fee for domestic transfers?: "no"
    What was the fee before?: 15
    How long does a transfer at home take?:
    What does a replacement card cost?:
    What is the interest rate on savings?:
- text: Check-in at the Larch Hotel is from 15:00, and check-out by 11:00. Breakfast is served on the first floor from 7:00 and costs €14. The sauna is free for guests. Parking is €20 a night. Dogs are not allowed. Bookings can be cancelled without charge until two days before arrival.
  asks:
    By when do I have to leave my room?: 11
    How much is it to park?: 20
    Where is breakfast?: first floor
    Can I bring my dog?: "no"
    Is the sauna included?: "yes"
    When does breakfast end?:
    What floor is the sauna on?:
    How much is a late check-out?:
    What is the wifi password?:
