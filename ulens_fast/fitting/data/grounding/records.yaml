# Model-written and made up. A text is to be turned into JSON with these fields, or with a `tool`
# into a call of it. A field with nothing after it is one that the text does not give.
- text: Mira Holt joined us from Danver Labs in 2019 and now leads the data team, reporting to Paul Enning.
  fields: {name: Mira Holt, manager: Enning, previous_employer: Danver, salary: , office: }
- text: The Old Mill, on Ferry Road, seats 60 and is closed on Mondays. Its chef, Ugo Neri, trained in Parma.
  fields: {restaurant: Old Mill, city: , seats: 60, owner: , closed_on: Monday}
- text: Two parcels left our Leeds depot on 4 May and should reach Ms Achebe in York by 7 May.
  fields: {recipient: Achebe, origin: Leeds, weight: , destination: York, carrier: }
- text: Found near Elm Park, a ginger cat of about three years, with a blue collar. Ring Dana on 555-0142.
  fields: {animal: cat, pet_name: , colour: ginger, phone: 555-0142, breed: }
- text: Rovers beat Athletic 3-1 before 12,400 fans. Silva scored twice, and Kane was sent off.
  fields: {winner: Rovers, stadium: , attendance: "12,400", referee: , loser: Athletic}
- text: The server db-7 ran out of disk at 02:10 and was back at 03:45. Noor was on call, and Felix wrote the report.
  fields: {host: db-7, cause: disk, resolved_at: "03:45", report_author: Felix, severity: }
- text: We borrowed $12,000 from Crest Bank over 48 months, after paying a deposit of $3,000 on the van.
  fields: {lender: Crest, interest_rate: , amount: "12,000", monthly_payment: , months: 48}
- text: Tide Tables, translated by Ann Roe from the Norwegian of Per Vik, won the Hale Award in 2016.
  fields: {title: Tide Tables, author: Vik, translator: Roe, year_published: , publisher: }
- text: This Rioja from Bodega Luz spent 18 months in oak. It was bottled in 2020 and goes well with lamb.
  fields: {producer: Luz, vintage: , grape: , food_pairing: lamb, region: Rioja}
- text: Officer Brandt stopped a white van on the A12 at 23:20. The driver, Leo Marsh, was fined £100.
  fields: {driver: Marsh, speed: , road: A12, officer: Brandt, plate: }
- text: The lamp was £48 and is now £36. It is 40 cm tall, made of brass, and 14 are left.
  fields: {price: 36, material: brass, width: , in_stock: 14, brand: }
- text: Our study followed 240 nurses in Ontario for six years. It was led by Dr Sato and appeared in Sleep Review.
  fields: {sample_size: 240, funder: , journal: Sleep Review, year: , lead_author: Sato}
- text: Jon and Alma marry on 12 June at St Anne's, with dinner afterwards at Birch Farm. Please reply by 1 May.
  fields: {ceremony_venue: Anne, start_time: , reception_venue: Birch, dress_code: , bride: Alma}
- text: Mount Teral rises to 3,912 m. It was first climbed in 1904 by Ida Brun, from a hut at 2,600 m.
  fields: {height_m: "3,912", country: , first_ascent_year: 1904, range: , climber: Brun}
- text: I bought the X200 blender at Homely last week, and the lid has cracked. I would like a replacement. Sam Oduya
  fields: {customer: Oduya, order_number: , product: X200 | blender, store: Homely, email: }
- text: The meter read 48,210 in March, up from 47,630. The account is in the name of T. Varga, on the Saver tariff.
  fields: {current_reading: "48,210", previous_reading: "47,630", tariff: Saver, amount_due: , account_number: }
- text: Orbis is buying Pellam for $80 million. Pellam, based in Austin, has 150 staff and makes sensors.
  fields: {buyer: Orbis, target: Pellam, buyer_headquarters: , price: 80 | 80000000, closing_date: }
- text: The beginners' pottery class meets on Tuesdays for eight weeks. Bring an apron. Clay is included in the fee.
  fields: {subject: pottery, teacher: , day: Tuesday, fee: , level: beginner}
- text: Rex, a collie of 19 kg, had his rabies shot today from Dr Amin. His owner is Mrs Pell.
  fields: {pet_name: Rex, age: , vet: Amin, owner: Pell, next_visit: }
- text: A quake of magnitude 5.8 struck 30 km from Arica on Sunday. Twelve people were hurt, and a school was damaged.
  fields: {magnitude: 5.8, depth_km: , nearest_city: Arica, deaths: , day: Sunday}
- text: The portrait, in oil on oak, was sold by the Lyle family to the Marden Gallery for £90,000.
  fields: {artist: , medium: oil, buyer: Marden, seller: Lyle, year_painted: }
- text: Version 2.4 of fastgrid needs Python 3.10 and is under the MIT licence. Ola Berg maintains it.
  fields: {package: fastgrid, version: 2.4, license: MIT, release_date: , maintainer: Berg}
- text: The ferry Aurora takes 900 passengers and 120 cars from Hirta to Sandvoe in 95 minutes.
  fields: {ship: Aurora, cars: 120, operator: , arrival_port: Sandvoe, fare: }
- text: Councillor Reyes moved to repair the pool, and Councillor Dunn seconded. It passed with seven votes to two.
  fields: {proposer: Reyes, seconder: Dunn, cost: , chair: , meeting_date: }
- text: Plant the Ruby tulips 15 cm deep in October. They flower in April and grow to 45 cm.
  fields: {variety: Ruby, planting_month: October, spacing_cm: , height_cm: 45, soil: }
- text: Nia Cole, 34, of Bristol, ran the marathon in 2:41 and came second behind Eva Lund.
  fields: {winner: Lund, winner_age: , runner_up: Cole, winning_time: , race: marathon}
- text: Thanks for your gift of $75 to River Trust, made in memory of Walter Kim. Your receipt number is 30918.
  fields: {donor: , amount: 75, charity: River Trust, receipt_number: 30918, payment_method: }
- text: The lease runs for 24 months from 1 March. Gale Estates lets the shop to Bo Tran, who has paid a deposit of €2,400.
  fields: {landlord: Gale, tenant: Tran, monthly_rent: , deposit: "2,400", address: }
- text: Book me a table at Sorrel for four on Friday.
  tool: reserve_table
  fields: {restaurant: Sorrel, people: 4 | four, day: Friday, time: }
- text: Send 40 euros to Marta from my savings account.
  tool: transfer_money
  fields: {recipient: Marta, amount: 40, from_account: savings, iban: }
- text: I'm in Oslo now and need a train to Bergen.
  tool: find_trains
  fields: {origin: Oslo, destination: Bergen, date: , travel_class: }
- text: Remind me to call the dentist.
  tool: set_reminder
  fields: {task: dentist, date: , time: }
- text: Tell Ben that the meeting with Aiko is cancelled.
  tool: send_email
  fields: {recipient_name: Ben, email_address: , message: cancelled | canceled}
- text: Order 7731 came broken, so please refund it. Order 7702 was fine.
  tool: refund_order
  fields: {order_id: 7731, reason: broken, amount: , customer_id: }
- text: Turn the bedroom down from 22 to 18 degrees.
  tool: set_thermostat
  fields: {room: bedroom, temperature: 18, duration_minutes: }
- text: Get me a taxi to the airport at 6:15, I have two suitcases.
  tool: order_taxi
  fields: {pickup_address: , destination: airport, time: "6:15", bags: 2 | two}
- text: Open a bug for the login page freezing, and give it to Ines. Karl found it.
  tool: create_issue
  fields: {title: login, assignee: Ines, reporter: Karl, priority: , milestone: }
- text: How do you say "good evening" in Polish?
  tool: translate
  fields: {text: good evening, target_language: Polish, dialect: }
- text: I want to hire an estate car in Porto for five days.
  tool: rent_car
  fields: {city: Porto, car_type: estate, days: 5 | five, driver_age: , start_date: }
- text: Sell 15 of my 60 shares in Norvik.
  tool: place_trade
  fields: {company: Norvik, action: sell, quantity: 15, limit_price: }
- text: Move my appointment with Dr Weiss from Monday to Wednesday.
  tool: reschedule
  fields: {doctor: Weiss, new_day: Wednesday, new_time: , patient_name: }
- text: Two large margheritas, please, to 8 Canal Street.
  tool: order_pizza
  fields: {pizza: margherita, size: large, address: Canal, phone: , crust: }
