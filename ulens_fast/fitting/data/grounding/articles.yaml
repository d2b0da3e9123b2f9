# Model-written. Some texts are made up, and none is to be relied on.
# Each question has the words that a right answer must hold, with | between alternatives.
# A question with nothing after it is one that the text does not answer.
- text: The first attempt at a canal across Panama was begun by the French in 1881 under Ferdinand de Lesseps, who had earlier built the Suez Canal. Yellow fever and landslides ruined the company, which collapsed in 1889. The United States took over the works in 1904, and John Stevens persuaded Roosevelt to abandon a sea-level design in favour of locks. His successor, George Goethals, completed the canal in 1914.
  asks:
    Who led the French effort?: Lesseps
    When did the French company go bankrupt?: 1889
    What kind of design was given up?: sea-level
    Who was in charge after Stevens?: Goethals
    Besides disease, what brought the company down?: landslides
    Which waterway had de Lesseps already completed?: Suez
    When did the French begin a canal across Panama?: 1881
    Who persuaded Roosevelt to abandon a sea-level design?: Stevens
    Who was the successor of John Stevens?: Goethals
    When did the British begin a canal across Panama?:
    Who persuaded Roosevelt to abandon locks?:
    What ruined the American company?:
    Who was the predecessor of John Stevens?:
    In what year was the Suez Canal completed?:
    When did the United States give up the works?:
    Who completed the canal in 1889?:
- text: In the light reactions of photosynthesis, which take place in the thylakoid membranes, water is split and oxygen is released as a by-product. The energy is stored briefly in ATP and NADPH. These then drive the Calvin cycle in the stroma, where the enzyme rubisco fixes carbon dioxide. Rubisco is slow and sometimes binds oxygen by mistake, a wasteful process known as photorespiration that worsens in hot weather.
  asks:
    Where does the Calvin cycle occur?: stroma
    What is broken apart to give oxygen?: water
    What does rubisco sometimes take up in error?: oxygen
    Under what conditions is photorespiration more of a problem?: hot
    What powers the fixing of carbon?: ATP | NADPH
    Which enzyme fixes carbon dioxide?: rubisco
    What wasteful process worsens in hot weather?: photorespiration
    What is released as a by-product of the light reactions?: oxygen
    Which enzyme splits water?:
    Where is energy stored for the long term?:
    What efficient process improves in hot weather?:
    What is released as a by-product of the Calvin cycle?:
    Who discovered photorespiration?:
    Where do the dark reactions split water?:
    What does rubisco never bind by mistake?:
- text: The Duchy of Valmer passed to Ottilie II in 1412, after her uncle Conrad died without heirs. She repealed the salt tax that he had imposed, but kept the levy on wool, which paid for a standing force of 3,000 pikemen. The barons of the east rose against her in 1419 and were defeated at Rennick. Their leader, Hugo of Stade, was pardoned, whereas his ally the Bishop of Orm was exiled to Denmark.
  asks:
    Who ruled Valmer before Ottilie?: Conrad
    Which tax did Ottilie do away with?: salt
    How was the army funded?: wool
    Who was sent abroad after the revolt?: Bishop
    What happened to the head of the rebellion?: pardoned
    Where were the barons of the east defeated?: Rennick
    Which tax did Ottilie repeal?: salt
    In what year did the Duchy pass to Ottilie?: 1412
    Which tax did Ottilie introduce?:
    Where were the barons of the west defeated?:
    Who was executed after the revolt?:
    In what year did Ottilie die?:
    How many pikemen did the barons have?:
    Who died with many heirs?:
    Where was Hugo of Stade exiled to?:
- text: A central bank that wishes to slow inflation usually raises its policy rate, making loans dearer and saving more attractive. The effect on prices is thought to arrive with a lag of twelve to eighteen months. When rates are already near zero, the bank may instead buy government bonds, a policy called quantitative easing. Critics argue that this mainly benefits owners of assets, while supporters credit it with preventing deflation.
  asks:
    What becomes more appealing when rates go up?: saving
    How long does it take for prices to respond?: twelve | eighteen | 12
    Who gains most from bond buying, according to its opponents?: owners
    What do its defenders say that it averted?: deflation
    What does a bank purchase when it cannot cut any further?: bonds
    What is the policy of buying government bonds called?: quantitative easing
    What does a bank raise in order to slow inflation?: rate
    Who argues that it mainly benefits owners of assets?: critics
    What is the policy of selling government bonds called?:
    What does a bank raise in order to speed up inflation?:
    Who do supporters say is harmed by quantitative easing?:
    How long is the lag before employment is affected?:
    What do critics credit with preventing deflation?:
    What may the bank buy when rates are very high?:
    What makes loans cheaper and saving more attractive?:
- text: Ludwig van Beethoven was born in Bonn in 1770 and moved to Vienna at twenty-one, where he studied with Haydn. His Third Symphony was first meant to honour Napoleon, but he struck out the dedication when the latter crowned himself emperor. By 1818 he was so deaf that visitors wrote their remarks in notebooks. He finished only one opera, Fidelio, against nine symphonies and thirty-two piano sonatas.
  asks:
    who was beethoven's teacher in vienna: Haydn
    how many operas did beethoven write: one | 1
    who was the third symphony originally dedicated to: Napoleon
    how did people talk to beethoven when he was deaf: notebooks | wrote
    how old was beethoven when he left bonn: twenty-one | 21
    Where was Beethoven born?: Bonn
    Whom was the Third Symphony meant to honour?: Napoleon
    How many piano sonatas did he finish?: thirty-two | 32
    when did beethoven die:
    who was the ninth symphony dedicated to:
    how many string quartets did beethoven write:
    where was fidelio first performed:
    when did beethoven start to lose his hearing:
    Where did Haydn move at twenty-one?:
    Which opera did Beethoven leave unfinished?:
- text: Glaciers move in two ways. Internal deformation, the slow creep of ice crystals under their own weight, dominates in cold polar ice, whereas basal sliding requires a film of meltwater and is typical of temperate glaciers. Rock carried along the edges is left as lateral moraines, and a terminal moraine marks the furthest advance. Unlike rivers, which cut V-shaped valleys, glaciers leave broad troughs, which are called fjords once the sea has flooded them.
  asks:
    What is needed for a glacier to slide on its bed?: meltwater
    Which kind of motion matters most near the poles?: deformation | creep
    What shows how far a glacier once reached?: terminal
    What produces V-shaped valleys?: rivers
    What is a drowned glacial trough called?: fjord
    What is rock carried along the edges of a glacier left as?: lateral
    What is the slow creep of ice crystals called?: deformation
    What marks the furthest advance of a glacier?: terminal
    What is rock carried along the centre of a glacier left as?:
    What is the rapid creep of ice crystals called?:
    What does internal deformation not require in tropical glaciers?:
    What are V-shaped valleys called once flooded?:
    What marks the furthest retreat of a glacier?:
    What dominates in warm polar ice?:
    What shape of valley do fjords cut?:
- text: The Tessin Act of 1987 obliges landlords to return a deposit within thirty days, unless they give written reasons. Disputes go first to a housing tribunal of three members, and may be appealed to the district court only on points of law. In Marsh v Okafor the court held that ordinary wear cannot be charged to a tenant. The Act does not cover student halls or farms, which remain under the older Tenancies Code.
  asks:
    Where is a disagreement heard at first?: tribunal
    On what grounds is an appeal allowed?: law
    What can a tenant not be made to pay for?: wear
    Which law governs farms?: Tenancies Code
    What lets a landlord keep a deposit for longer?: written reasons
    How many members does the housing tribunal have?: three | 3
    Within how many days must a landlord return a deposit?: thirty | 30
    Which case held that ordinary wear cannot be charged to a tenant?: Marsh
    How many members does the district court have?:
    In what year was the Tenancies Code passed?:
    Which case held that ordinary wear can be charged to a tenant?:
    Within how many days must a tenant pay a deposit?:
    What does the Tenancies Code not cover?:
    Where may disputes be appealed on points of fact?:
    What obliges tenants to give written reasons?:
- text: A compiler first breaks source text into tokens, and a parser then arranges these into a syntax tree. Most modern compilers translate the tree into an intermediate representation, so that one optimiser can serve many languages. Register allocation, which is often treated as a graph colouring problem, comes near the end. An interpreter, by contrast, runs the program directly, which starts faster but is usually slower overall.
  asks:
    What builds the syntax tree?: parser
    Why is an intermediate form used?: one optimiser | many languages
    As what kind of problem is the assignment of registers often seen?: colouring | coloring
    What advantage does an interpreter have?: starts faster | faster
    What is the output of the first stage?: tokens
    What do most modern compilers translate the tree into?: intermediate
    What does a parser arrange tokens into?: tree
    What runs the program directly?: interpreter
    What do few modern compilers translate the tree into?:
    What kind of problem is parsing often treated as?:
    Who wrote the first compiler?:
    What does an interpreter arrange tokens into?:
    What starts slower but is slower overall?:
    What does a compiler last break source text into?:
    What is never treated as a graph colouring problem?:
- text: Lake Orumba lies at 1,840 metres in the Kesh highlands and is fed by the Talu and Mirim rivers. It has no outlet, so its water is mildly salty. Since 1965 irrigation for cotton has lowered its surface by nine metres, stranding the port of Dzar some four kilometres inland. Flamingos still breed on the southern shore, but the native carp has been displaced by perch, which were introduced for sport.
  asks:
    Why is the lake brackish?: outlet
    Which crop is to blame for the falling level?: cotton
    How far is Dzar from the water now?: four | 4
    Which fish is not native to the lake?: perch
    By how much has the level dropped?: nine | 9
    What breeds on the southern shore?: flamingos
    Why were perch introduced?: sport
    What has lowered the surface since 1965?: irrigation
    Which river drains Lake Orumba?:
    What breeds on the northern shore?:
    How deep is the lake?:
    Why were carp introduced?:
    What has raised the surface since 1965?:
    What has the native perch been displaced by?:
    At what height does Lake Talu lie?:
- text: The Meiji Restoration of 1868 ended the rule of the Tokugawa shoguns and moved the imperial seat from Kyoto to Edo, which was renamed Tokyo. The new leaders, mostly young samurai from Satsuma and Choshu, abolished the feudal domains and introduced conscription. The navy was modelled on Britain's and the constitution on Prussia's. Discontented samurai under Saigo Takamori rebelled in 1877, but were beaten by the conscript army.
  asks:
    What was Tokyo formerly called?: Edo
    Which country served as the pattern for the constitution?: Prussia
    Who held power before 1868?: Tokugawa | shoguns
    Who put down the rising of 1877?: conscript
    Where had the emperor lived before the move?: Kyoto
    What was Edo renamed?: Tokyo
    On which country was the navy modelled?: Britain
    Who led the discontented samurai in 1877?: Saigo
    On which country was the school system modelled?:
    What was Kyoto renamed?:
    Who led the conscript army in 1877?:
    When did the rule of the Tokugawa shoguns begin?:
    What did the new leaders refuse to abolish?:
    Where were the old leaders mostly from?:
    When did contented peasants rebel?:
- text: Insulin is made by the beta cells of the pancreas and lowers blood sugar, while glucagon, from the alpha cells, raises it. In type 1 diabetes the beta cells are destroyed, usually in childhood. Type 2, which accounts for about nine cases in ten, begins instead with resistance to the hormone and is first treated with diet and metformin. Banting and Best isolated insulin in Toronto in 1921.
  asks:
    which hormone increases blood glucose: glucagon
    what is the most common type of diabetes: type 2
    what drug is used first for type 2 diabetes: metformin
    where was insulin discovered: Toronto
    which cells produce glucagon: alpha
    Which cells make insulin?: beta
    What does type 2 begin with?: resistance
    Who isolated insulin in 1921?: Banting
    what is a normal blood sugar level:
    who discovered glucagon:
    what do the delta cells of the pancreas make:
    where is insulin broken down in the body:
    who was the first patient to be given insulin:
    In which type are the alpha cells destroyed?:
    What is type 1 first treated with?:
- text: Marguerite Delorme (1861–1934) trained as an engraver in Lyon before turning to sculpture. Her early bronzes were praised by the critic Paul Anet but sold poorly, and she lived by teaching. Recognition came with The Ferryman, bought by the city of Nantes in 1902. After her son was killed at Verdun she worked only in stone, producing eleven war memorials. Her pupil Irène Vasse later gave her drawings to the Louvre.
  asks:
    What was Delorme's first trade?: engraver | engraving
    How did she earn a living early on?: teaching
    Which work made her name?: Ferryman
    What material did she use in her last years?: stone
    Who donated the drawings?: Vasse
    Which critic praised her early bronzes?: Anet
    Where was her son killed?: Verdun
    Which city bought The Ferryman in 1902?: Nantes
    Which critic attacked her early bronzes?:
    Where was her husband killed?:
    Who was Delorme's teacher?:
    How many bronzes did she produce?:
    Which city sold The Ferryman in 1902?:
    Where did Paul Anet train as an engraver?:
    To whom did Vasse give her bronzes?:
- text: Utilitarians such as Bentham and Mill judge an act by its consequences, whereas Kant held that some duties, such as not lying, bind us whatever follows. Mill departed from Bentham in ranking pleasures of the mind above those of the body. A common objection is that the theory could justify punishing an innocent person. Rule utilitarianism, which evaluates general practices rather than single acts, was developed partly in reply.
  asks:
    Who thought that certain obligations hold regardless of the outcome?: Kant
    Which pleasures did Mill think were lower?: body | bodily
    What might the theory permit, according to its critics?: innocent
    What does rule utilitarianism assess?: practices
    With whom did Mill disagree about pleasures?: Bentham
    Who ranked pleasures of the mind above those of the body?: Mill
    Which duty did Kant say binds us whatever follows?: lying
    What do utilitarians judge an act by?: consequences
    Who ranked pleasures of the body above those of the mind?:
    What is a rare objection to Kant's theory?:
    Who developed rule utilitarianism?:
    Which duty did Bentham say always binds us?:
    What do utilitarians never judge by its consequences?:
    Who departed from Kant in ranking duties?:
    What could the theory never justify?:
- text: The Norland Railway opened between Askvik and Brue in 1874 on a narrow gauge, and was widened to standard gauge in 1921. Timber made up most of its freight until the iron mine at Holt began shipping ore. The line was electrified in 1958, cutting the journey from five hours to three. Passenger trains were withdrawn in 1989 because of competition from buses, though a volunteer society runs excursions each summer.
  asks:
    When was the track converted?: 1921
    What did the line mainly carry at first?: timber
    How long did the trip take before electrification?: five | 5
    Why did passenger service end?: buses
    Who operates trains for tourists?: volunteer
    When were passenger trains withdrawn?: 1989
    Where was the iron mine?: Holt
    When was the line electrified?: 1958
    When were freight trains withdrawn?:
    Where was the copper mine?:
    Who runs excursions each winter?:
    How long is the line?:
    In what year did the mine at Holt open?:
    When was the line narrowed from standard gauge?:
    What made up the least of its freight?:
- text: Jupiter's four largest moons were seen by Galileo in 1610. Io, the innermost, is heated by tides and has hundreds of active volcanoes. Europa is thought to hide a salty ocean under its ice. Ganymede is larger than the planet Mercury and is the only moon known to generate its own magnetic field, while Callisto, the outermost, has the most heavily cratered surface.
  asks:
    which galilean moon is closest to jupiter: Io
    which moon has a magnetic field: Ganymede
    what causes the volcanoes on io: tides | tidal
    what planet is smaller than ganymede: Mercury
    which of the four moons is farthest out: Callisto
    Who saw Jupiter's four largest moons in 1610?: Galileo
    Which moon is thought to hide a salty ocean?: Europa
    Which moon has the most heavily cratered surface?: Callisto
    how many moons does jupiter have in total:
    what is the largest moon of saturn:
    how thick is the ice on europa:
    who named the moons of jupiter:
    when did the first spacecraft reach jupiter:
    Which moon is cooled by tides?:
    Who saw Jupiter's four smallest moons?:
- text: The Senate of Corvia has 84 members, of whom 60 are elected by the provinces for six years and the rest are appointed by the President. It may delay ordinary bills for a year, but money bills for only a month. Its Speaker votes only to break a tie. A proposal to abolish the chamber was rejected in a referendum in 2004 by 58 per cent of voters, although the Liberal and Green parties had both backed it.
  asks:
    Who chooses the senators that are not elected?: President
    For how long can the Senate hold up a budget?: month
    When does the Speaker cast a vote?: tie
    Which parties wanted to get rid of the Senate?: Liberal | Green
    How many senators do the provinces choose?: 60
    For how many years are members elected by the provinces?: six | 6
    Which parties backed the proposal?: Liberal | Green
    When was the proposal rejected?: 2004
    For how many years do appointed members serve?:
    Which parties opposed the proposal?:
    What proposal was approved in 2004?:
    Who appoints the Speaker?:
    How many members does the lower house have?:
    For how long may the President delay ordinary bills?:
    What share of senators rejected the proposal?:
- text: Steel is an alloy of iron with less than about two per cent carbon; with more, the metal is cast iron, which is brittle. Henry Bessemer's converter of 1856 made steel cheap by blowing air through molten pig iron, but it could not remove phosphorus, a problem solved by Sidney Thomas with a lining of limestone. Adding chromium resists rust, and tungsten keeps tools hard when they are hot.
  asks:
    Which impurity defeated the original converter?: phosphorus
    Who found a way to deal with that impurity?: Thomas
    Which element protects against corrosion?: chromium
    What is the drawback of cast iron?: brittle
    What was forced through the liquid metal?: air
    What did Bessemer blow through molten pig iron?: air
    What keeps tools hard when they are hot?: tungsten
    What is an alloy of iron with less than two per cent carbon?: steel
    What did Bessemer blow through solid cast iron?:
    What keeps tools soft when they are hot?:
    In what year did Thomas invent his lining?:
    What is an alloy of copper with two per cent carbon?:
    What made steel expensive in 1856?:
    Which problem did Bessemer solve with limestone?:
    What is added to encourage rust?:
- text: The Brethren of the Lamp were a lay movement that arose in the weaving towns of Flanders around 1380. They rejected oaths and military service, but unlike the Poor Friends they accepted infant baptism. Pope Martin V tolerated them, whereas his successor ordered their books burned. Many then fled to Bohemia, where they introduced the making of lace. The last known community dissolved in 1611.
  asks:
    What practice set the Brethren apart from the Poor Friends?: baptism
    Where did the refugees go?: Bohemia
    What craft did they bring with them?: lace
    Who put up with the movement?: Martin
    Apart from fighting, what did they refuse?: oaths
    Which pope tolerated the Brethren?: Martin
    Where did the Brethren of the Lamp arise?: Flanders
    When did the last known community dissolve?: 1611
    Which pope ordered their books burned?:
    Where did the Poor Friends arise?:
    Who founded the Brethren?:
    What craft did they introduce to Flanders?:
    When did the first community of Poor Friends dissolve?:
    What did the Brethren accept that the Pope rejected?:
    Where did few of the Poor Friends flee?:
- text: The first football World Cup was held in 1930 in Uruguay, whose team beat Argentina 4–2 in the final. Only thirteen countries took part, since most European sides would not make the sea voyage. The trophy was later named after Jules Rimet, and Brazil was allowed to keep it on winning for a third time in 1970. It was stolen in Rio de Janeiro in 1983 and has never been recovered.
  asks:
    who lost the first world cup final: Argentina
    how many teams played in the 1930 world cup: thirteen | 13
    who won the first world cup: Uruguay
    why did european teams miss the first world cup: voyage | sea
    when did brazil get to keep the trophy: 1970
    Where was the first World Cup held?: Uruguay
    Whom was the trophy later named after?: Rimet
    Where was the trophy stolen?: Rio
    who scored the first goal in a world cup:
    where was the 1970 world cup held:
    who stole the jules rimet trophy:
    who won the world cup in 1934:
    when did brazil first win the world cup:
    When was the trophy recovered?:
    Which team beat Uruguay 4–2 in the final?:
- text: A prime number has no divisors other than one and itself. Euclid proved that there are infinitely many, by supposing a finite list and constructing a number that none of them divides. The sieve of Eratosthenes finds them by crossing out multiples. Whether every even number above two is the sum of two primes, as Goldbach conjectured in 1742, remains unproven. The difficulty of factoring large products underlies RSA encryption.
  asks:
    Who showed that the primes never run out?: Euclid
    How does the sieve work?: crossing out | multiples
    What is the status of Goldbach's claim?: unproven
    What does the security of RSA rest on?: factoring
    What did Euclid assume for the sake of argument?: finite
    Who proved that there are infinitely many primes?: Euclid
    In what year did Goldbach make his conjecture?: 1742
    What does the difficulty of factoring large products underlie?: RSA
    Who proved Goldbach's conjecture?:
    In what year did Euclid give his proof?:
    What does the ease of factoring small products underlie?:
    Who proved that there are finitely many primes?:
    What is every odd number the sum of?:
    What did Eratosthenes conjecture in 1742?:
    What finds primes by adding multiples?:
- text: Halvard Foods was founded in 1952 as a herring cannery and moved into frozen meals under its second chairman, Nils Aker. It bought its rival Brisa in 1998 for 240 million kroner, and sold its fishing fleet two years later to reduce debt. Exports, chiefly to Germany and Poland, now bring in 65 per cent of revenue. The firm employs 1,900 people, down from a peak of 3,400.
  asks:
    What was the company's original business?: herring | cannery
    Why were the boats sold?: debt
    What was the largest number of staff it ever had?: 3,400
    Which competitor did it take over?: Brisa
    What share of income comes from abroad?: 65
    Who was the second chairman?: Aker
    Which rival did it buy in 1998?: Brisa
    To which countries does the firm chiefly export?: Germany | Poland
    Who was the first chairman?:
    How much did the fishing fleet sell for?:
    From which countries does the firm chiefly import?:
    When was Brisa founded?:
    Which rival did it sell in 1998?:
    Why did it buy a fishing fleet?:
    What share of revenue do imports bring in?:
- text: Honey bee workers are sterile females that live about six weeks in summer, while the queen may live five years. Drones, which hatch from unfertilised eggs, have no sting and are driven out in autumn. A forager reports distant flowers by a waggle dance, whose angle gives the direction relative to the sun, as Karl von Frisch showed. The varroa mite, originally a parasite of Asian bees, is now the chief threat to hives.
  asks:
    Which bees cannot sting?: drones
    What does the angle of the dance convey?: direction
    What was the mite's first host?: Asian
    How long can a queen survive?: five | 5
    When are the males expelled?: autumn
    How long do workers live in summer?: six | 6
    What dance reports distant flowers?: waggle
    Which bees hatch from unfertilised eggs?: drones
    How long do workers live in winter?:
    What dance reports nearby water?:
    Who discovered the varroa mite?:
    Which bees are driven out in spring?:
    How many eggs does a queen lay?:
    What was originally a parasite of African bees?:
    Which bees are sterile males?:
- text: The siege of Castel Moro began in March 1647, when General Albrecht Thun surrounded the town with 14,000 men. The garrison of 2,200, under Lucia Ferrante, held out for five months. A relief fleet from Genoa was scattered by a storm, and hunger forced a surrender in August. The defenders were allowed to march out with their flags, but not their cannon. The Peace of Lodi returned the town to Genoa three years later.
  asks:
    Who commanded the defence?: Ferrante
    How large was the besieging army?: 14,000
    Why did the town give up?: hunger
    What did the garrison have to leave behind?: cannon
    What stopped help from arriving?: storm
    What scattered the relief fleet from Genoa?: storm
    Which treaty returned the town to Genoa?: Lodi
    For how long did the garrison hold out?: five | 5
    Who commanded the relief fleet?:
    How many men did Thun lose?:
    What scattered the relief army from Milan?:
    Which treaty took the town from Genoa?:
    What forced Thun to surrender?:
    When did Ferrante surround the town?:
    What were the attackers allowed to march out with?:
- text: Mary Shelley began Frankenstein in 1816, while staying near Geneva with Percy Shelley and Lord Byron, who had proposed that each guest write a ghost story. The novel appeared anonymously two years later. It is told through the letters of Robert Walton, an Arctic explorer who rescues Victor Frankenstein from the ice. The creature, who is never named, learns to read from Paradise Lost.
  asks:
    who suggested the ghost story contest: Byron
    who is the narrator of the letters in frankenstein: Walton
    what book does the monster read: Paradise Lost
    where did mary shelley start writing frankenstein: Geneva
    who does walton save: Victor | Frankenstein
    When did Mary Shelley begin Frankenstein?: 1816
    Who proposed that each guest write a ghost story?: Byron
    From which book does the creature learn to read?: Paradise Lost
    who played the monster in the 1931 film:
    where does victor frankenstein go to university:
    who is the first person the creature kills:
    when was mary shelley born:
    who are walton's letters written to:
    Whom does Victor Frankenstein rescue from the ice?:
    What name is the creature given?:
- text: Earthquakes send out P waves, which compress the rock and travel fastest, and S waves, which shake it sideways and cannot pass through liquid. The absence of S waves on the far side of the globe revealed that the outer core is molten. Surface waves arrive last, yet do the most damage. The Richter scale has largely been replaced by moment magnitude, which does not saturate for very large events.
  asks:
    Which waves reach a station first?: P
    Which waves are the most destructive?: surface
    What did the missing S waves show?: molten | outer core
    Which measure is preferred today?: moment
    What stops S waves?: liquid
    What can S waves not pass through?: liquid
    What has largely replaced the Richter scale?: moment
    Which waves compress the rock?: P
    What can P waves not pass through?:
    What revealed that the inner core is solid?:
    What has largely replaced moment magnitude?:
    Which waves do the least damage?:
    When was the Richter scale devised?:
    Which waves shake the rock sideways and travel fastest?:
    What did the presence of S waves on the far side reveal?:
- text: The University of Aldmoor received its charter in 1838, although teaching had begun a decade earlier in a former brewery. Women were admitted to lectures in 1879, but could not take degrees until 1902. Its library, the gift of the shipowner James Currie, holds 1.2 million volumes. Of some 18,000 students, a quarter come from overseas. The medical school is on a separate campus at Fenby, six miles to the north.
  asks:
    Where were the first classes held?: brewery
    From when could women graduate?: 1902
    How did the library's donor make his money?: shipowner | ship
    What proportion of students are international?: quarter
    Where do future doctors study?: Fenby
    Where is the medical school?: Fenby
    When were women admitted to lectures?: 1879
    How many volumes does the library hold?: 1.2
    Where is the law school?:
    Who granted the charter?:
    When were women first allowed to teach?:
    How many volumes does the medical school hold?:
    What lies six miles to the south?:
    When did the university lose its charter?:
    Whose gift was the brewery?:
- text: The Inca state was ruled from Cusco and bound together by some 40,000 kilometres of road, along which runners carried messages. It had no writing, and kept its accounts on knotted cords called quipus. Subjects paid tax in labour rather than in goods. When Francisco Pizarro arrived in 1532, the empire had just been weakened by smallpox and by a civil war, in which Atahualpa defeated his half-brother Huáscar.
  asks:
    How were records kept?: quipus | cords
    In what form was tax paid?: labour | labor
    Who lost the civil war?: Huáscar | Huascar
    What was the capital?: Cusco
    Which disease had struck the empire?: smallpox
    What were the knotted cords called?: quipus
    What had weakened the empire before 1532?: smallpox | civil war
    Whom did Atahualpa defeat?: Huáscar | Huascar
    What was the Inca writing called?:
    Who was the father of Atahualpa?:
    What had strengthened the empire before 1532?:
    How many soldiers did Pizarro bring?:
    What goods did nobles pay tax in?:
    Whom did Huáscar defeat in the civil war?:
    When did Francisco Pizarro leave?:
- text: Classical conditioning, described by Pavlov, links a neutral signal to a reflex, as when dogs salivate at a bell. In operant conditioning, studied by Skinner with rats and pigeons, behaviour is shaped by what follows it. Rewards that come unpredictably produce the most persistent habits, which helps to explain gambling. If the reward stops altogether, the response fades, a process called extinction, though it may return after a rest.
  asks:
    Who worked with birds?: Skinner
    What sort of reward makes a habit hardest to break?: unpredictably | unpredictable
    What is the dying away of a response called?: extinction
    What human activity does this help to account for?: gambling
    When can a faded response come back?: rest
    Which rewards produce the most persistent habits?: unpredictably | unpredictable
    Who described classical conditioning?: Pavlov
    What do dogs salivate at?: bell
    Which rewards produce the least persistent habits?:
    What is the process called in which a response grows stronger?:
    Who studied operant conditioning with cats?:
    In what year did Pavlov describe conditioning?:
    What do pigeons salivate at?:
    Which animals did Pavlov use to study operant conditioning?:
    What is behaviour shaped by in neutral conditioning?:
- text: Port Selwyn has a humid climate, with a wet season from November to April. January is the hottest month, averaging 29 degrees, and July the coolest at 21. Cyclone Hilda destroyed a third of the houses in 1974, after which building on the dunes was banned. At the 2011 census the town had 46,300 inhabitants, of whom 38 per cent spoke Tavi at home and 9 per cent Hindi. Tourism has overtaken sugar as the main employer.
  asks:
    What is the mean temperature in the coldest month?: 21
    What was prohibited after the storm?: building | dunes
    Which industry used to provide the most jobs?: sugar
    What share of people speak Hindi?: 9
    When do the rains end?: April
    What was the population at the 2011 census?: "46,300"
    Which cyclone struck in 1974?: Hilda
    Which is the hottest month?: January
    What was the population at the 2001 census?:
    Which cyclone struck in 1984?:
    What share of people speak English at home?:
    Which is the wettest month?:
    What has overtaken tourism as the main employer?:
    Where was building encouraged after 1974?:
    What share spoke Tavi at work?:
- text: Public-key cryptography uses a pair of keys, one of which can be published. The idea was made public by Diffie and Hellman in 1976, although Clifford Cocks had found a similar scheme in secret at GCHQ. Because it is slow, it is generally used only to agree on a session key, and the data itself is encrypted with a symmetric cipher such as AES. Certificates, signed by a trusted authority, prevent an attacker from substituting his own key.
  asks:
    Who had the idea earlier, but could not publish it?: Cocks
    Why is it not used for the whole message?: slow
    What protects the bulk of the data?: symmetric | AES
    What keeps a false key from being swapped in?: certificates
    Where was the secret work done?: GCHQ
    Who made the idea public in 1976?: Diffie
    What is an example of a symmetric cipher?: AES
    Who signs certificates?: authority
    Who invented AES?:
    In what year did Cocks publish his scheme?:
    What is an example of a slow symmetric cipher?:
    What allows an attacker to substitute his own key?:
    How long is a session key?:
    What is it generally used for because it is fast?:
    Where had Hellman found a similar scheme in secret?:
- text: The series Harbour Lights ran for six seasons on Channel Nine, from 2009 to 2015. It stars Nadia Crewe as the coastguard officer Tess Morgan, and Owen Pryce as her brother Dylan, who leaves at the end of the fourth season. Though set in Cornwall, it was filmed mostly in Pembrokeshire. The theme song, "Salt Air", was written by Ed Lyle and sung by Mina Hart. The final episode drew 7.4 million viewers.
  asks:
    who plays dylan in harbour lights: Pryce
    where was harbour lights filmed: Pembrokeshire
    who sings the theme song of harbour lights: Hart
    when does tess's brother leave the show: fourth | 4
    when did harbour lights end: 2015
    For how many seasons did Harbour Lights run?: six | 6
    Who wrote the theme song?: Lyle
    How many viewers did the final episode draw?: 7.4
    who plays tess's mother in harbour lights:
    how many episodes of harbour lights are there:
    who created harbour lights:
    why does dylan leave harbour lights:
    when is the harbour lights movie coming out:
    Who plays Tess Morgan's sister?:
    How many viewers did the first episode draw?:
- text: The Black Death reached Sicily on Genoese ships in 1347, and within five years had killed at least a third of Europe's people. It was caused by the bacterium Yersinia pestis, carried by fleas, although doctors of the time blamed bad air. The shortage of workers drove wages up, and England's Statute of Labourers tried in vain to hold them down. Ragusa was the first port to isolate arriving ships, initially for thirty days.
  asks:
    What did physicians then think was the cause?: bad air
    What effect did the plague have on pay?: up | rose | increase | higher
    Where did quarantine begin?: Ragusa
    Which measure failed?: Statute
    Where did the disease first land?: Sicily
    Which law tried in vain to hold wages down?: Statute
    What was the first port to isolate ships?: Ragusa
    What drove wages up?: shortage
    Which law succeeded in holding wages down?:
    Who identified the bacterium?:
    What was the last port to isolate ships?:
    What drove rents up?:
    When did the Black Death reach England?:
    Which virus caused the Black Death?:
    On whose ships did the Black Death leave Sicily?:
- text: In a four-stroke petrol engine, a spark ignites the mixture near the end of the compression stroke. A diesel engine has no spark plugs, and relies on the heat of much higher compression, which also makes it more efficient. Its drawbacks are soot and oxides of nitrogen; the former is trapped in a filter, and the latter are reduced with urea. A turbocharger, driven by the exhaust, packs more air into the cylinders.
  asks:
    What sets off the fuel in a diesel?: heat | compression
    What is used against nitrogen oxides?: urea
    What powers a turbocharger?: exhaust
    What does the filter catch?: soot
    Which engine wastes less fuel?: diesel
    What are the drawbacks of a diesel engine?: soot
    What is a turbocharger driven by?: exhaust
    What ignites the mixture in a petrol engine?: spark
    What are the drawbacks of a petrol engine?:
    What is a supercharger driven by?:
    How many spark plugs does a two-stroke engine have?:
    What is increased with urea?:
    Who invented the turbocharger?:
    Which engine relies on much lower compression?:
    What takes air out of the cylinders?:
- text: Kesh is spoken by about 90,000 people in three valleys, and is unrelated to the neighbouring Turkic languages, from which it has nonetheless borrowed its numerals. It has eleven cases but no gender, and the verb comes last. The missionary Anton Weil devised a Latin alphabet for it in 1908, which was replaced by Cyrillic in 1938. The upper valley's dialect is the most conservative, while that of the lower valley is the basis of the standard.
  asks:
    Which words has Kesh taken from its neighbours?: numerals | numbers
    Which script is the more recent?: Cyrillic
    On which dialect is the standard language founded?: lower
    What grammatical feature does it lack?: gender
    What was Weil's occupation?: missionary
    Who devised a Latin alphabet for it?: Weil
    What comes last in a sentence?: verb
    Which dialect is the most conservative?: upper
    Which languages is Kesh related to?:
    Who devised the Cyrillic alphabet for it?:
    What comes first in a sentence?:
    How many people speak the middle valley's dialect?:
    What replaced Cyrillic in 1938?:
    Which dialect is the least conservative?:
    From which languages has Kesh borrowed its cases?:
- text: The Nineteenth Amendment, ratified in August 1920, forbids denying the vote on account of sex. Its text had first been introduced in Congress in 1878 by Senator Aaron Sargent. Several western states had already enfranchised women, beginning with Wyoming. Tennessee supplied the decisive thirty-sixth ratification, after the young legislator Harry Burn changed his vote at the urging of his mother.
  asks:
    what was the first state to let women vote: Wyoming
    which state was the last one needed to ratify the 19th amendment: Tennessee
    who introduced the 19th amendment: Sargent
    when did women get the right to vote in the us: 1920
    who convinced harry burn: mother
    When was the Nineteenth Amendment ratified?: 1920
    Which state supplied the thirty-sixth ratification?: Tennessee
    Who changed his vote?: Burn
    who was president when the 19th amendment passed:
    when did women get the vote in britain:
    what was the first state to ratify the 19th amendment:
    who was the first woman elected to congress:
    when was the 18th amendment ratified:
    Which eastern state first enfranchised women?:
    Who changed his vote at the urging of his father?:
- text: Gothic builders combined the pointed arch, the rib vault and the flying buttress, which carried the roof's thrust outside and so freed the walls for glass. The style first appeared at Saint-Denis under Abbot Suger, and displaced the heavier Romanesque. The race for height ended when the choir of Beauvais fell in 1284. The name itself was an insult, coined by Renaissance writers who thought the style barbarous.
  asks:
    What made large windows possible?: buttress
    Which style came before Gothic?: Romanesque
    What put a stop to ever taller churches?: Beauvais | choir
    Who gave the style its name?: Renaissance
    Who was the patron of the first Gothic building?: Suger
    Where did the Gothic style first appear?: Saint-Denis
    Which heavier style did Gothic displace?: Romanesque
    In what year did the choir of Beauvais fall?: 1284
    Where did the Romanesque style first appear?:
    Who designed the choir of Beauvais?:
    Which lighter style did Gothic displace?:
    In what year did the choir of Saint-Denis fall?:
    Which writers thought the style beautiful?:
    What carried the roof's thrust inside?:
    Which compliment was coined by Abbot Suger?:
- text: In the trial, 612 adults with chronic migraine were given either velotrin or a placebo for twenty-four weeks. Those on the drug had 4.1 fewer headache days a month, against 1.8 in the control group. The commonest side effect was nausea, and seven patients withdrew because of dizziness. No benefit was seen in smokers. The authors, who were funded by the manufacturer, call for a longer study in adolescents.
  asks:
    How much did the placebo group improve?: 1.8
    Why did some people drop out?: dizziness
    For whom did the drug not work?: smokers
    Who paid for the research?: manufacturer
    How long did treatment last?: twenty-four | 24
    What was the commonest side effect?: nausea
    How many adults took part?: 612
    How many patients withdrew because of dizziness?: seven | 7
    What was the rarest side effect?:
    How many adolescents took part?:
    What dose of velotrin was given?:
    How many patients withdrew because of nausea?:
    In which group was the greatest benefit seen?:
    How many more headache days did those on the drug have?:
    In whom do the authors call for a shorter study?:
- text: The Nile has two main branches, which meet at Khartoum. The White Nile, flowing from Lake Victoria, is the longer, but the Blue Nile, which rises at Lake Tana in Ethiopia, supplies most of the water and silt. The yearly flood ceased in Egypt when the Aswan High Dam was finished in 1970 with Soviet help. The temples of Abu Simbel had to be cut up and moved above the rising reservoir.
  asks:
    where do the blue and white nile join: Khartoum
    what is the source of the blue nile: Tana
    which branch of the nile carries more water: Blue
    who helped egypt build the aswan dam: Soviet
    why did the nile stop flooding: dam
    Which lake does the White Nile flow from?: Victoria
    When was the Aswan High Dam finished?: 1970
    Which temples had to be moved?: Abu Simbel
    how long is the nile river:
    what sea does the nile flow into:
    who built the temples of abu simbel:
    what is the name of the reservoir behind the aswan dam:
    which country is lake victoria in:
    Where do the three main branches part?:
    When did the yearly flood begin in Ethiopia?:
- text: Under mercantilism, governments sought to export more than they imported, in order to pile up gold. Adam Smith attacked the doctrine, arguing that wealth lies in production. David Ricardo went further, showing with English cloth and Portuguese wine that two countries gain from trade even if one is better at making everything. Friedrich List replied that young industries need tariffs until they can compete, an argument that proved popular in Germany and America.
  asks:
    What was the aim of running a surplus?: gold
    Who defended protection?: List
    Which product stood for Portugal in the example?: wine
    Where did Smith locate a nation's riches?: production
    Where was the case for tariffs well received?: Germany | America
    What do young industries need, according to List?: tariffs
    Who attacked the doctrine of mercantilism?: Smith
    Who showed that two countries gain from trade?: Ricardo
    Who defended mercantilism against Ricardo in Portugal?:
    What do mature industries need, according to List?:
    Where did List's argument prove unpopular?:
    In which book did Smith attack the doctrine?:
    Who showed that two countries lose from trade?:
    Under what did governments seek to import more than they exported?:
    Who argued with Portuguese cloth and English wine?:
- text: The grey marsh wren nests in reeds along the Baltic coast and winters in Senegal. The male builds up to five nests, of which the female lines one with feathers. She lays four to six eggs and incubates them alone for thirteen days. Adults eat mostly spiders, but the chicks are fed on caterpillars. Numbers halved between 1970 and 2000 as wetlands were drained, and the mink has since become its main predator.
  asks:
    Where does the bird spend the cold months?: Senegal
    What do the young eat?: caterpillars
    Who sits on the eggs?: female
    What caused the decline?: drained | drainage | draining
    What is put inside the chosen nest?: feathers
    For how many days does the female incubate the eggs?: thirteen | 13
    What has become its main predator?: mink
    What do the adults mostly eat?: spiders
    For how many days does the male incubate the eggs?:
    What was its main predator before 1970?:
    Why did numbers double after 2000?:
    How long do the adults live?:
    What does the male line the other nests with?:
    How many nests does the female build?:
    What are the chicks never fed on?:
- text: Apollo 11 was launched on a Saturn V on 16 July 1969. Four days later Neil Armstrong and Buzz Aldrin landed the lunar module Eagle in the Sea of Tranquility, while Michael Collins stayed in orbit aboard Columbia. They spent about two and a half hours outside and gathered 21.5 kilograms of rock. After splashing down in the Pacific, the crew were kept in quarantine for three weeks.
  asks:
    who did not walk on the moon on apollo 11: Collins
    what was the name of the apollo 11 command module: Columbia
    where did apollo 11 land on the moon: Tranquility
    how long was the first moonwalk: two and a half | 2.5
    what rocket took apollo 11 to the moon: Saturn
    When was Apollo 11 launched?: 16 July | July 16 | 1969
    Who stayed in orbit aboard Columbia?: Collins
    How much rock did they gather?: 21.5
    who was the last man to walk on the moon:
    where was apollo 11 launched from:
    what ship picked up the apollo 11 crew:
    when did apollo 12 launch:
    how much did the apollo program cost:
    Who landed Columbia in the Sea of Tranquility?:
    How long was the quarantine before the launch?:
- text: The dockers' strike of 1926 in Marlport began when the Harbour Board cut the daily wage from twelve shillings to ten. Led by Agnes Rourke, it spread to the carters but not to the railwaymen, whose union had just signed its own agreement. The mayor asked for troops, and the Home Secretary refused. After nine weeks the old wage was restored, though the demand for an eight-hour day was dropped.
  asks:
    What was the pay before the cut?: twelve | 12
    Which workers stayed out of the dispute?: railwaymen
    Who turned down the request for soldiers?: Home Secretary
    What did the strikers fail to win?: eight-hour
    Who joined the dockers?: carters
    Who led the dockers' strike?: Rourke
    Who asked for troops?: mayor
    After how long was the old wage restored?: nine | 9
    Who led the railwaymen's union?:
    Who sent troops to Marlport?:
    How many dockers went on strike?:
    When did the Harbour Board raise the wage to fourteen shillings?:
    What was the mayor's name?:
    Which demand did the Harbour Board drop?:
    Whose union had just refused its own agreement?:
- text: An acid gives up protons and a base accepts them, according to the definition of Brønsted and Lowry; Lewis later widened the idea to any acceptor of an electron pair. The pH scale, introduced by Sørensen at the Carlsberg laboratory, is logarithmic, so each step is a tenfold change. A buffer resists such change, and consists of a weak acid with its salt. In blood the main buffer is bicarbonate, which holds the pH near 7.4.
  asks:
    Whose definition is the broader one?: Lewis
    Where was the pH scale invented?: Carlsberg
    What keeps the acidity of blood steady?: bicarbonate
    What takes up protons?: base
    How big is the difference between two steps of the scale?: tenfold | ten | 10
    What consists of a weak acid with its salt?: buffer
    What is the main buffer in blood?: bicarbonate
    Who introduced the pH scale?: Sørensen | Sorensen
    What consists of a strong acid with its salt?:
    Who narrowed the definition of Lewis?:
    What is the main buffer in seawater?:
    Which linear scale did Lowry introduce?:
    What is the pH of the stomach?:
    What gives up electrons, according to Brønsted?:
    At which laboratory did Lewis introduce the pH scale?:
- text: Emperor Tavian divided his realm into twelve circuits, each under a civil governor and a separate military commander, so that neither could rebel alone. Officials were chosen by examination, except in the frontier circuits, where posts were hereditary. He issued paper money backed by silk. His grandson Maur printed so much of it, to pay for a failed invasion of the southern islands, that peasants went back to barter.
  asks:
    Why was authority in each circuit split?: rebel | rebellion
    How were posts filled at the border?: hereditary | inherited
    What stood behind the currency?: silk
    Who caused the inflation?: Maur
    What did farmers do when the money lost its worth?: barter
    Who was Tavian's grandson?: Maur
    What was the paper money backed by?: silk
    Into how many circuits did Tavian divide his realm?: twelve | 12
    Who was Tavian's son?:
    Which islands did Maur conquer?:
    What were the coins backed by?:
    How many frontier circuits were there?:
    Who divided the realm into twenty circuits?:
    Which successful invasion did Maur pay for?:
    Where were officials chosen by election?:
- text: DNA is copied by polymerases, which can add bases in one direction only. The leading strand is therefore made continuously, and the lagging strand in short Okazaki fragments that ligase then joins. Helicase unwinds the double helix ahead of them. Meselson and Stahl showed in 1958, using heavy nitrogen, that each new molecule keeps one old strand. The ends of chromosomes shorten at each copying, unless telomerase rebuilds them.
  asks:
    what enzyme unzips dna: helicase
    what joins okazaki fragments together: ligase
    which strand is made in pieces: lagging
    what isotope did meselson and stahl use: nitrogen
    what stops chromosomes from getting shorter: telomerase
    What joins the Okazaki fragments?: ligase
    Which strand is made continuously?: leading
    When did Meselson and Stahl use heavy nitrogen?: 1958
    what enzyme makes the rna primer:
    in what phase of the cell cycle is dna copied:
    who discovered the structure of dna:
    where in the cell does dna replication take place:
    how long are okazaki fragments:
    What can add bases in both directions?:
    What lengthens at each copying unless ligase rebuilds it?:
- text: The Ostrander Dam was proposed in 1931 to control floods on the Pell River, but Congress withheld funds until a drought made irrigation the stronger argument. Built of earth rather than concrete, because the bedrock was too weak, it stands 74 metres high. Its reservoir drowned the village of Amity, whose 800 residents were moved to New Hope. Turbines were added in 1967. Salmon have not passed the site since, despite a fish ladder.
  asks:
    What was the dam's original purpose?: floods | flood
    Why was concrete not used?: bedrock
    Where were the villagers resettled?: New Hope
    When did it start to generate power?: 1967
    What changed the mind of Congress?: drought
    Which village was drowned by the reservoir?: Amity
    How high is the dam?: 74
    In what year was the dam proposed?: 1931
    Which village was saved by the reservoir?:
    In what year was the dam completed?:
    How high is the fish ladder?:
    Why were the turbines removed?:
    Who proposed the dam?:
    Why was the dam built of concrete rather than earth?:
    How many residents were moved to Amity?:
- text: Jazz took shape in New Orleans from blues, ragtime and brass bands. Louis Armstrong, who followed King Oliver to Chicago in 1922, shifted its weight from the ensemble to the soloist. The big bands of the swing era played for dancers, but bebop, led by Charlie Parker on saxophone and Dizzy Gillespie on trumpet, was fast and meant for listening. Miles Davis reacted against it with a cooler, sparer manner.
  asks:
    Whom did Armstrong go north to join?: Oliver
    What instrument did Parker play?: saxophone
    Who was the audience for swing?: dancers
    What did Davis turn away from?: bebop
    What did Armstrong make more important?: soloist | solo
    Who followed King Oliver to Chicago in 1922?: Armstrong
    Who led bebop on trumpet?: Gillespie
    Where did jazz take shape?: New Orleans
    Who followed Armstrong to New York in 1922?:
    Who led bebop on piano?:
    Which slow style did Gillespie lead?:
    Where did ragtime take shape?:
    When did the swing era end?:
    Who shifted the weight from the soloist to the ensemble?:
    Whom did the small bands of the bebop era dance for?:
- text: A treaty binds only the states that ratify it, whereas customary law binds all, save those that have persistently objected. The International Court of Justice, in The Hague, has fifteen judges elected for nine years, and may hear a dispute only if both sides consent. Individuals cannot bring cases before it. Its judgments are final, but enforcement is left to the Security Council, where any permanent member can block action.
  asks:
    Which states escape a custom?: objected
    What does the Court need before it can take a case?: consent
    Who is responsible for making states comply?: Security Council
    How long is a judge's term?: nine | 9
    Who has no standing before the Court?: individuals
    How many judges does the Court have?: fifteen | 15
    What binds only the states that ratify it?: treaty
    Where is the International Court of Justice?: Hague
    Where can the Court's judgments be appealed?:
    How many permanent members does the Council have?:
    What binds only the states that reject it?:
    Who elects the judges?:
    Where can individuals bring cases?:
    For how many years are members of the Council elected?:
    What may the Court hear if neither side consents?:
- text: The album Paper Moons was recorded in Lisbon in the winter of 1996 and released the following May. It was the band's first without the drummer Kit Salter, who was replaced by Joan Abbey. The lead single, "Undertow", reached number three in Britain, and "Glass House" number eleven. Reviewers were divided, but the record sold two million copies and won the Meridian Prize. The band split up during the tour that followed.
  asks:
    who played drums on paper moons: Abbey
    what was the first single from paper moons: Undertow
    how high did glass house chart: eleven | 11
    where was paper moons recorded: Lisbon
    what award did paper moons win: Meridian
    When was Paper Moons recorded?: 1996
    Who replaced Kit Salter?: Abbey
    How many copies did the record sell?: two million | 2 million
    who produced paper moons:
    who wrote the song undertow:
    why did kit salter leave the band:
    what was the band's first album:
    how high did undertow chart in america:
    Which drummer replaced Joan Abbey?:
    Which single reached number one in Britain?:
- text: Crop rotation keeps soil fertile because legumes, such as clover, host bacteria that fix nitrogen. The Norfolk system of wheat, turnips, barley and clover did away with the fallow year, and the turnips fed cattle through the winter. After 1913 the Haber process made nitrogen fertiliser from air and natural gas, and many farms turned to a single crop. The surplus runs off into rivers, where it feeds algae that rob fish of oxygen.
  asks:
    What did the Norfolk system make unnecessary?: fallow
    What did livestock eat in the cold season?: turnips
    What actually captures the nitrogen in clover?: bacteria
    What harms the fish?: algae | oxygen
    What did many farms do once fertiliser was available?: single crop
    What fed cattle through the winter?: turnips
    Which process made nitrogen fertiliser after 1913?: Haber
    Where does the surplus run off?: rivers
    What fed sheep through the summer?:
    Who invented the Norfolk system?:
    Which process made phosphate fertiliser before 1913?:
    What supplies fish with oxygen?:
    Which single crop did farms turn to?:
    What keeps soil barren because of legumes?:
    Which system brought in the fallow year?:
- text: The explorer Edmund Rask left Hobart in 1839 with two ships, the Petrel and the Resolve, to look for the south magnetic pole. The Resolve was crushed by ice in the second winter, and her crew crossed to the Petrel. Rask charted 600 miles of coast, which he named for his patron, Lady Ashby. The surgeon, Thomas Bell, kept scurvy at bay with seal meat. The expedition came home in 1842 without having reached its goal.
  asks:
    Which vessel survived?: Petrel
    What was the object of the voyage?: pole
    After whom was the coast named?: Ashby
    How was disease prevented?: seal
    What was Bell's job?: surgeon
    Which ship was crushed in the second winter?: Resolve
    When did Rask leave Hobart?: 1839
    How many miles of coast did Rask chart?: 600
    Which ship was lost in the first winter?:
    Who was the captain of the Resolve?:
    When did Rask reach the magnetic pole?:
    How many men died of scurvy?:
    Which port did the expedition return to?:
    What did Lady Ashby name for her patron?:
    Which ship did the Petrel's crew cross to?:
- text: A relational database stores data in tables, and a primary key identifies each row. An index speeds up reading at the cost of slower writes. Transactions are atomic, meaning that either all of their changes take effect or none do; to survive a crash, changes are first written to a log. Edgar Codd proposed the model at IBM in 1970, but Oracle was the first to sell such a system. Document stores give up joins in exchange for easier scaling.
  asks:
    What is the downside of an index?: slower writes | writes
    Which company brought the model to market first?: Oracle
    How is data protected from a crash?: log
    What do document stores sacrifice?: joins
    Where did Codd work?: IBM
    What identifies each row?: primary key
    Who proposed the relational model?: Codd
    What speeds up reading at the cost of slower writes?: index
    What identifies each column?:
    What speeds up writes at the cost of slower reading?:
    Who proposed document stores?:
    In what year did Oracle sell its first system?:
    What do relational databases give up for easier scaling?:
    Where are changes last written, to cause a crash?:
    Which company was the last to sell such a system?:
- text: The heart's right ventricle pumps blood to the lungs through the pulmonary artery, and the left ventricle, whose wall is thicker, sends it to the body through the aorta. The mitral valve lies between the left atrium and ventricle. Each beat starts in the sinoatrial node, and is slowed by the vagus nerve. William Harvey described the circulation in 1628, but could not see the capillaries, which Malpighi later found in frogs.
  asks:
    which chamber of the heart has the thickest wall: left ventricle
    where does the heartbeat originate: sinoatrial
    who discovered capillaries: Malpighi
    what vessel carries blood from the heart to the lungs: pulmonary
    what nerve lowers the heart rate: vagus
    Which valve lies between the left atrium and ventricle?: mitral
    Who described the circulation in 1628?: Harvey
    In which animals did Malpighi find capillaries?: frogs
    what valve is between the right atrium and right ventricle:
    what vein brings blood back to the heart:
    what is a normal resting heart rate:
    who performed the first heart transplant:
    which arteries supply the heart muscle:
    Which nerve speeds up each beat?:
    In which animals did Harvey see capillaries?:
- text: The National Renewal Front was formed in 1971 by army officers and small landowners who opposed land reform. It boycotted the election of 1975, won a fifth of the seats in 1980, and entered government as the junior partner of the Christian Union. Its moderate wing, under Elias Varga, favoured joining the customs union, and broke away when the party refused. Support has since shifted from the countryside to the suburbs.
  asks:
    What were the founders against?: land reform
    With whom did the Front govern?: Christian Union
    Why did the moderates leave?: customs union | refused
    Where do its voters live now?: suburbs
    In which election did it not take part?: 1975
    Who led the moderate wing?: Varga
    What share of the seats did it win in 1980?: fifth
    When was the Front formed?: 1971
    Who led the radical wing?:
    What share of the seats did it win in 1985?:
    Which reform did the founders support?:
    What was Varga's new party called?:
    Who was the Front's junior partner?:
    Which election did the Christian Union boycott?:
    Which large landowners formed the Front?:
- text: Light slows down on entering glass, and so bends towards the normal, as Snell's law describes. Blue light is bent more than red, which is why a prism spreads white light into colours, as Newton showed. Beyond a critical angle, light inside the glass cannot escape at all; optical fibres depend on this total internal reflection. A convex lens brings rays together and corrects long sight, while a concave one spreads them.
  asks:
    Which colour is deflected less?: red
    What do fibres rely on?: internal reflection
    Which lens makes rays diverge?: concave
    Who demonstrated the spectrum?: Newton
    What happens to the speed of light in glass?: slows | slower | decreases
    Which law describes how light bends on entering glass?: Snell
    Which colour is bent more than red?: blue
    What does a convex lens correct?: long sight
    What is the critical angle of glass?:
    Which law describes how light speeds up on entering glass?:
    Which colour is bent more than blue?:
    Who invented optical fibres?:
    What does a flat lens correct?:
    Which lens brings rays together and corrects short sight?:
    What depends on partial external reflection?:
- text: Saint Brannoc's Abbey was founded by Cistercians in 1147 and grew rich on wool. Fire destroyed the nave in 1290, and the rebuilding was paid for by the Earl of Dunmere, who is buried in the choir. At its dissolution in 1539 only nine monks remained. The lead was stripped from the roof, and the stone went to build Harcourt Hall. The ruins, painted by Turner, have belonged to a trust since 1951.
  asks:
    What was the source of the abbey's wealth?: wool
    Who financed the repairs?: Dunmere
    What became of the masonry?: Harcourt
    When was the abbey closed?: 1539
    Who owns the site today?: trust
    Who is buried in the choir?: Dunmere
    What destroyed the nave?: fire
    How many monks remained in 1539?: nine | 9
    Who is buried in the nave?:
    How many monks were there in 1290?:
    What destroyed the choir?:
    When did Turner paint the ruins?:
    Who was the first abbot?:
    Which order founded Harcourt Hall?:
    What did the abbey grow poor on?:
- text: The Montreal Protocol of 1987 phased out chlorofluorocarbons, which had been used in refrigerators and spray cans. Molina and Rowland had warned in 1974 that their chlorine destroys ozone, but governments acted only after British scientists found a hole over Antarctica. Poorer countries were given ten more years and a fund to help them. The substitutes, hydrofluorocarbons, spare the ozone but warm the climate, and are limited by the Kigali Amendment.
  asks:
    What prompted governments to act?: hole
    What is wrong with the replacements?: warm
    Which element does the damage?: chlorine
    What restricts hydrofluorocarbons?: Kigali
    How much extra time did developing nations get?: ten | 10
    Who found a hole over Antarctica?: British
    What did the Montreal Protocol phase out?: chlorofluorocarbons | CFCs
    When did Molina and Rowland give their warning?: 1974
    Who found a hole over the Arctic?:
    In what year was the Kigali Amendment agreed?:
    What were richer countries given?:
    Which substitutes cool the climate?:
    Who invented chlorofluorocarbons?:
    What did the Montreal Protocol phase in?:
    Who warned in 1974 that fluorine creates ozone?:
- text: In chess, each side begins with sixteen pieces, and White moves first. The knight is the only piece that can jump over others. A pawn that reaches the far rank is promoted, usually to a queen. The game descends from the Indian chaturanga, and came to Europe by way of Persia. Wilhelm Steinitz became the first official world champion in 1886, and in 1997 the computer Deep Blue beat Garry Kasparov.
  asks:
    where did chess originate: India | Indian
    which chess piece can jump: knight
    who was the first world chess champion: Steinitz
    who lost to deep blue: Kasparov
    who goes first in chess: White
    How many pieces does each side begin with?: sixteen | 16
    What is a pawn usually promoted to?: queen
    When did Steinitz become world champion?: 1886
    how many squares are on a chess board:
    who is the current world chess champion:
    which company built deep blue:
    which piece can only move diagonally:
    when did chess come to europe:
    Which computer did Kasparov beat in 1997?:
    By way of which country did the game come to India?:
- text: Sociologists distinguish absolute poverty, the lack of basic necessities, from relative poverty, which is commonly set at 60 per cent of the median income. Seebohm Rowntree's survey of York found that want came in a cycle, striking in childhood, early parenthood and old age. Oscar Lewis blamed a culture passed down in families, a view that William Julius Wilson rejected, pointing instead to the loss of factory jobs from the inner cities.
  asks:
    Which measure depends on what others earn?: relative
    Which city did Rowntree study?: York
    What did Wilson see as the cause?: jobs
    Who thought that poverty is inherited through habits?: Lewis
    What pattern did the survey reveal?: cycle
    At what share of the median income is relative poverty set?: 60
    Whose view did Wilson reject?: Lewis
    Who blamed a culture passed down in families?: Lewis
    At what share of the mean income is absolute poverty set?:
    Which city did Lewis survey?:
    Whose view did Rowntree reject?:
    Who supported the view of Lewis?:
    When was the survey of York made?:
    What did Wilson say had moved into the inner cities?:
    In which stage of life did want never strike?:
