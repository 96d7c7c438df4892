"""The natural text on which a lossy verdict rests. Nothing may be calibrated, ranked or repaired on it."""

import re

MIN_POSITIONS = 1000
"""A mean KL over fewer positions depends too much on which they are. The passages have more words than this."""

PASSAGES = (
    "The old man had kept the shop open through two floods and a war, and he saw no reason to close it now. Every "
    "morning he swept the step, wound the clocks in the window and sat down behind the counter with the newspaper. "
    "Hardly anyone came in. One afternoon in November a boy appeared at the door, holding a watch in both hands. "
    '"It was my grandfather\'s," he said. "Can you make it go again?"',
    "A volcano forms where molten rock rises through the crust and reaches the surface. If the lava is thin, gas "
    "escapes from it easily, and the eruption is fairly gentle. Thick lava traps the gas until the pressure becomes "
    "too great. The largest eruptions throw so much ash into the upper atmosphere that the whole planet cools for a "
    "year or two. This happened in 1816, when harvests failed across Europe and North America.",
    "I bought this tent for a week of walking in Scotland, and I have mixed feelings about it. It weighs less than "
    "two kilograms and goes up in five minutes, even in the dark. Unfortunately the zip broke on the third night, and "
    "water came in at one corner. The company answered my email within a day and sent a new one for free. I would "
    "recommend it for summer, but not for bad weather.",
    "Before you install the update, save your work and connect the laptop to a power supply. Open the settings menu, "
    "select the second tab, and click the button at the bottom of the page. The download is about 3 GB, so it may "
    "take some time on a slow connection. Do not turn the computer off while the progress bar is showing. If you see "
    "an error message, write down its number and contact the help desk.",
    "The railway reached the valley in 1874, and within ten years the population had tripled. Farmers who had once "
    "sold their milk in the nearest village could now send it to the capital overnight. Hotels were built along the "
    "lake, followed by a school, a hospital and a small theatre. The line was closed after the Second World War, when "
    "most goods had moved to the roads. Today its tunnels and embankments are used by cyclists.",
    "Most adults need between seven and nine hours of sleep, although the amount varies from person to person. People "
    "who regularly get less are more likely to have high blood pressure, and they make more mistakes at work. Doctors "
    "usually suggest simple changes before they prescribe any medicine. Go to bed at the same time every night, keep "
    "the room cool and dark, and avoid coffee after lunch. See someone if the problem lasts for more than a month.",
    '"Did you remember to call the plumber?" Maria asked. "I tried twice, but nobody picked up," said Tom. "Well, we '
    "can't go on washing the dishes in the bath.\" He promised to try again first thing in the morning. She looked at "
    "him for a moment, then laughed and handed him a towel. Outside it had started to snow, and the neighbour's dog "
    "was barking at something in the hedge.",
    "Shares in the airline fell by 8% on Monday after it warned that profits would be lower than expected. The company "
    "blamed the rising cost of fuel and a strike by ground staff, which led to more than 400 cancelled flights. Its "
    "chief executive told investors that bookings for the summer remained strong. Analysts were less confident, and "
    "several pointed out that its rivals had faced the same problems with better results.",
    "A prime number is a whole number greater than one that can be divided only by one and by itself. The first few "
    "are 2, 3, 5, 7 and 11. To see that the list never ends, suppose that it did, multiply all of them together, and "
    "add one. The result leaves a remainder when it is divided by any number on the list. It must therefore have a "
    "prime factor that we left out, which is a contradiction.",
    "The tenant shall pay the rent on the first day of each month and shall keep the property in good condition. No "
    "changes may be made to the building without the written consent of the owner. Either party may end this "
    "agreement by giving sixty days of notice. The deposit will be returned within two weeks after the keys have been "
    "handed back, less the cost of any damage beyond normal wear.",
    "Her third album is quieter than the first two, and much the better for it. The drums have almost disappeared, "
    "leaving a piano, a cello and a voice that seems to come from the next room. Not every song works, and the last "
    "one goes on for far too long. But the best of them stay in your head for days. It is the kind of record that "
    "you want to play to a friend as soon as it has finished.",
    "Why do leaves change colour in the autumn? During the summer they are full of a green pigment, which the tree "
    "uses to capture energy from light. As the days grow shorter, the tree breaks it down and stores the useful parts "
    "in its roots and branches. The yellow and orange that were there all along then become visible. Some species "
    "also produce a red pigment, especially when the days are bright and the nights are cold.",
    "We arrived in Lisbon late in the evening, tired and very hungry. Our room was at the top of a narrow house, with "
    "a view over the roofs to the river. The next day we took the tram up to the castle and got lost on the way down. "
    "A woman selling fruit drew us a map on a paper bag. It turned out to be wrong, but it led us to the best meal of "
    "the whole trip.",
    "Some teachers argue that homework does little for young children, and the evidence is largely on their side. "
    "Others reply that it builds habits which will matter later. Both groups tend to overlook how different one home "
    "is from another. A child with a quiet desk and a patient parent is not doing the same task as a child who has "
    "neither. Any fair policy has to begin with that fact.",
)

SENTENCES = tuple(sentence for passage in PASSAGES for sentence in re.split(r"(?<=[.?]) (?=[A-Z\"])", passage))
