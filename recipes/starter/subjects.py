"""What the training prompts are about. Model-written, and clear of the subjects in held_out.py."""


def _listed(text):
    return [" ".join(each.split()) for each in text.split(",")]


COUNTRIES = _listed("""
    France, Germany, Spain, Canada, Australia, China, Russia, Greece, Norway, Sweden, Finland,
    Denmark, Poland, Austria, Ireland, Turkey, Kenya, Nigeria, Morocco, Peru, Chile, Argentina,
    Colombia, Cuba, Thailand, Vietnam, Indonesia, South Korea, Iran, Hungary, Belgium, Iceland,
    Switzerland, the Netherlands, New Zealand, Ukraine, Ethiopia, Nepal, Scotland, Pakistan""")
CITIES = _listed("""
    Paris, Berlin, Madrid, Toronto, Sydney, Beijing, Moscow, Athens, Oslo, Vienna, Dublin, Istanbul,
    Nairobi, Lima, Bangkok, Seoul, Amsterdam, Prague, Chicago, Barcelona, Singapore, Dubai""")
ANIMALS = _listed("""
    dog, cat, horse, cow, sheep, goat, pig, rabbit, lion, tiger, bear, wolf, fox, deer, giraffe,
    zebra, monkey, gorilla, panda, kangaroo, koala, camel, whale, dolphin, shark, penguin, parrot,
    duck, chicken, frog, snake, turtle, crocodile, spider, bee, butterfly, bat, squirrel, beaver,
    salmon, crab, cheetah, hedgehog, swan, mouse, seal""")
FOODS = _listed("""
    pasta, pizza, rice, pancakes, tomato soup, fried eggs, mashed potatoes, fruit salad, green tea,
    coffee, lemonade, cheese, yogurt, butter, sushi, curry, tacos, porridge, popcorn, cookies, jam,
    noodles, hummus, roast chicken, carrot cake, tofu, honey, dumplings, lasagna, muffins""")
JOBS = _listed("""
    nurse, teacher, pilot, farmer, lawyer, judge, chef, plumber, carpenter, firefighter, journalist,
    pharmacist, translator, photographer, mechanic, scientist, programmer, designer, manager,
    banker, waiter, tailor, coach, vet, surgeon, cashier, dancer, singer, diplomat, gardener""")
THINGS = _listed("""
    laptop, camera, fridge, microwave, printer, keyboard, battery, washing machine, car, motorbike,
    helicopter, submarine, tractor, guitar, drum, trumpet, microscope, calculator, backpack, tent,
    ladder, mirror, pillow, kettle, toaster, radio, television, robot, drone, bridge, dam, windmill,
    magnet, pencil, wallet, sofa, speaker, router, lock, zipper, parachute, credit card, passport,
    dictionary, vacuum cleaner, solar panel, jet engine, search engine, spreadsheet, headset""")
IDEAS = _listed("""
    democracy, friendship, honesty, patience, courage, kindness, creativity, leadership, teamwork,
    freedom, justice, curiosity, empathy, stress, happiness, motivation, memory, sleep, education,
    philosophy, psychology, history, geography, algebra, geometry, statistics, probability, logic,
    grammar, poetry, jazz, opera, ballet, architecture, photography, journalism, marketing, trade,
    insurance, taxation, banking, recycling, pollution, farming, tourism, electricity, magnetism,
    friction, sound, energy, erosion, evaporation, digestion, nutrition, hygiene, first aid,
    privacy, machine learning, artificial intelligence, the internet, cloud computing, encryption,
    email, Python, JavaScript, Linux, HTML, Git, recursion, open source software, social media,
    robotics, the Renaissance, the Middle Ages, the Industrial Revolution, the Olympic Games,
    mythology, human rights, public transport, remote work, wind power, biodiversity, culture,
    diffusion, time management, customer service, science fiction, classical music,
    modern art, debate""")
PEOPLE = _listed("""
    Marie Curie, Mozart, Beethoven, Plato, Aristotle, Socrates, Napoleon, Nelson Mandela, Confucius,
    Ada Lovelace, Alan Turing, Nikola Tesla, Marco Polo, Charles Dickens, Mark Twain, Leo Tolstoy,
    Florence Nightingale, Joan of Arc, Walt Disney, Charlie Chaplin, Archimedes, Homer, Bach""")
ACTIVITIES = _listed("""
    learn to swim, learn to draw, study for an exam, save money, sleep better, make friends,
    start running, train a puppy, clean an oven, write an essay, learn to code, speak in public,
    stay focused, eat well, read more books, take good photos, paint a wall, wash a sweater,
    plan a wedding, start a business, choose a password, back up my files, calm down, get fit,
    wake up early, learn to drive, play the guitar, keep a diary, tidy my room, lead a meeting,
    make a budget, grow tomatoes, wrap a gift, sew a button, catch a fish, debug a program,
    apologise to a friend, stop procrastinating, meditate, build a website, lose weight, ski""")
PLACES = _listed("""
    beach, forest, farm, market, school, hospital, castle, village, lake, cave, zoo, stadium, park,
    kitchen, theatre, factory, jungle, meadow, cafe, classroom, valley, playground, hotel, swamp""")
NAMES = _listed("""
    Anna, Ben, Carla, David, Elena, Farid, Grace, Hugo, Ines, Jack, Kim, Leo, Maria, Noah, Olga,
    Paul, Rosa, Sam, Tara, Victor, Wendy, Yusuf, Zoe, Alice, Bob, Emma, Omar, Lucy, Tom, Priya""")
COLOURS = _listed("red, blue, green, yellow, black, white, brown, purple, grey, pink, silver")
QUALITIES = _listed("""
    happy, brave, tiny, huge, quick, slow, bright, quiet, loud, gentle, rich, heavy, soft, sharp,
    early, polite, clever, strong, narrow, sweet, honest, lazy, generous, fragile, modern, rare""")
